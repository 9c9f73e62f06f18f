"""From `--config` and its overrides to a ConfigDict."""

import ast
import difflib
import inspect
import re
import runpy
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from mmjax.errors import UserError
from mmjax.experiment.config.defaults import default_config, shrink

_PACKAGE = Path(__file__).parents[2]
# A wheel holds the configs inside the package, and a checkout holds them beside it.
_CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def load_config(spec: str | Path) -> ConfigDict:
    """Loads an experiment's config.

    Args:
        spec: A .py file or the name of a packaged config, with any variants, as in `name:a,b`. The
            variant `smoke` shrinks any config. Others are the arguments of its `get_config`.

    Returns:
        A `ConfigDict` of every setting.

    Example:
        >>> mmjax.load_config("moons:smoke").flow.train_steps
        40
    """
    path, variants = _locate(str(spec))
    own = [variant for variant in variants if variant != "smoke"]
    try:
        get_config = runpy.run_path(str(path))["get_config"]
        if own and not inspect.signature(get_config).parameters:
            raise UserError("Its only variant is :smoke.")
        config = get_config(*own)
    except UserError as error:
        raise UserError(f"Cannot load the config {spec}. {error}") from error
    except Exception as error:
        raise UserError(
            f"{path} must define a get_config() that runs, but gave {error!r}."
        ) from error
    if not isinstance(config, ConfigDict):
        raise UserError(f"get_config() in {path} must return a ConfigDict.")
    config = complete(config.to_dict())
    if "smoke" in variants:
        shrink(config)
    return config


def config_name(spec: str) -> str:
    path, variants = _locate(spec)
    return "-".join([path.stem, *variants])


def complete(settings: Mapping[str, Any]) -> ConfigDict:
    """Returns the defaults with `settings` laid over them."""
    config = default_config()
    for key, value in flatten(settings):
        _assign(config, key, value)
    return config


def override(config: ConfigDict, key: str, text: str) -> None:
    """Sets `key` from text as it is typed on a command line."""
    current = _current(config, key)
    value: Any
    if isinstance(current, tuple):
        items = re.sub(r"^\((.*)\)$|^\[(.*)\]$", r"\1\2", text.strip()).split(",")
        value = tuple(_literal(item.strip()) for item in items if item.strip())
    else:
        value = text if isinstance(current, str) else _literal(text)
    _assign(config, key, value)


def flatten(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each setting with its dotted key."""
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _locate(spec: str) -> tuple[Path, list[str]]:
    name, *variants = re.split(r":(?=[\w,]+$)", spec)
    for path in (Path(name).expanduser(), _CONFIGS / f"{name}.py"):
        # It is run as Python, which a workdir's config.json must never be.
        if path.suffix == ".py" and path.is_file():
            return path, re.findall(r"\w+", "".join(variants))
    packaged = ", ".join(sorted(path.stem for path in _CONFIGS.glob("[!_]*.py")))
    raise UserError(f"There is no config {name!r}. Give a .py file, or one of: {packaged}.")


def _current(config: ConfigDict, key: str) -> Any:
    settings = dict(flatten(config.to_dict()))
    if key not in settings:
        close = difflib.get_close_matches(key, settings, n=1)
        hint = f"Did you mean {close[0]}?" if close else "docs/configuration.md lists them."
        raise UserError(f"There is no setting {key}. {hint}")
    return settings[key]


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, SyntaxError):
        return text


def _assign(config: ConfigDict, key: str, value: Any) -> None:
    kind = type(_current(config, key))
    # JSON has lists for tuples, and people type 1 for 1.0 and 1e5 for 100000.
    whole = isinstance(value, float) and value.is_integer()
    if (type(value), kind) in [(list, tuple), (int, float)] or (whole and kind is int):
        value = kind(value)
    if type(value) is not kind:
        raise UserError(f"{key} must be of type {kind.__name__}, not {value!r}.")
    config.update_from_flattened_dict({key: value})
