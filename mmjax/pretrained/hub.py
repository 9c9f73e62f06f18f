"""Model folders, on disk or on the Hugging Face hub."""

import itertools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmjax.errors import UserError

# The precisions that weight files are named for, best first.
VARIANTS = (None, "fp16", "bf16")


def model_folder(name: str, *patterns: str) -> Path:
    """Returns the local folder `name`, or downloads the hub model's files that match `patterns`."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    # A mistyped path is not sent to the hub.
    if len(path.parts) != 2 or Path(path.parts[0]).exists() or name.startswith("."):
        raise UserError("there is no such file or folder, and it is not a hub name (owner/model).")
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=list(patterns)))
    except Exception as error:  # Its HTTP client's errors have no common base class.
        raise UserError(
            f"it is not a folder, and the Hugging Face hub gave {type(error).__name__}. "
            "Check the name and the network, or download it and give its folder."
        ) from error


def find_file(folder: Path, *names: str) -> Path:
    for name in names:
        if (folder / name).is_file():
            return folder / name
    raise UserError(f"it has no {' or '.join(names)}.")


def find_weights(name: str, *stems: str) -> Path:
    """Returns a model's weights in the best format that it has, and downloads no other format."""
    for variant, suffix in itertools.product(VARIANTS, ("safetensors", "bin")):
        files = [".".join(filter(None, (stem, variant, suffix))) for stem in stems]
        folder = model_folder(name, *files)
        for file in files:
            if (folder / file).is_file():
                return folder / file
    raise UserError(f"it has no {' or '.join(stems)} as .safetensors or .bin.")


def read_options(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"its {path.name} is damaged ({error}).") from None


def require_options(options: Mapping[str, Any], supported: Mapping[str, Any]) -> None:
    """Refuses any option whose value differs from its value in `supported`."""
    for name, value in supported.items():
        if options.get(name, value) != value:
            raise UserError(f"{name}={options[name]!r} is not supported, only {value!r}.")
