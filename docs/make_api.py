"""Writes docs/api.md from the docstrings of the public names:

    python docs/make_api.py

It reads the source and imports none of it, so names that need PyTorch are included without it.
"""

import re
import textwrap
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import griffe

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/api.md"

# The page's sections, in order. Every public name must be in one.
GROUPS = {
    "Improving a sampler": "improve ImprovedSampler Findings Scores load",
    "Correctors": "fit_corrector Corrector",
    "Sampling": "sample Sampler Schedule Correction",
    "Flows": "Flow load_flow classifier_free reverse_time",
    "PyTorch": "from_torch from_diffusers DiffusersScheduler",
    "Marginals and likelihood": "forward_marginals backward_marginals invert log_likelihood",
    "Training a flow": "couple interpolate flow_matching_loss",
    "Sliced-Wasserstein flows": "swf.fit swf.SlicedFlow swf.load swf.sample_while_fitting swf.step",
    "Data": "load_data Dataset",
    "Configs and commands": (
        "default_config swf_config load_config run generate invert_data share compare"
    ),
    "Extending": "Solver SOLVERS CorrectorMethod FitContext CORRECTORS MODEL_FAMILIES",
    "The paper's bounds": "growth_bound additive_bound multiplicative_bound",
    "Errors": "UserError",
}

PREAMBLE = """\
# API reference

<!-- Generated from the docstrings by `python docs/make_api.py`. Edit those, not this page. -->
<!-- fmt:off -->

Array shapes are in brackets: [batch, \\*shape] is a batch of examples of any shape. Time runs from
noise at t = 0 to data at t = 1. The examples assume these imports and names:

```python
{setup}```
"""

SETUP = '''\
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import mmjax

key = jax.random.key(0)
x0 = jax.random.normal(key, (64, 2))  # noise
data = np.random.default_rng(0).normal([1, -1], 0.5, (2_000, 2)).astype(np.float32)


def velocity(t, x):
    """A smooth 2-D flow. The zero term gives it the FLOPs of a small network."""
    padding = jnp.tile(x, 70) @ jnp.zeros((140, 140))
    return jnp.array([1.0, -1.0]) - 0.5 * jnp.tanh(x) + padding[:, :2]


def corrector(t, x):
    return -0.1 * x
'''


@cache
def public_objects() -> dict[str, griffe.Object]:
    """Returns the public functions, classes and tables, by their names below `mmjax`."""
    package = griffe.load("mmjax", search_paths=[ROOT], allow_inspection=False)
    stub = ROOT / "mmjax/__init__.pyi"
    objects = {}
    for name, path in griffe.visit("mmjax", stub, stub.read_text()).imports.items():
        found = package[path.removeprefix("mmjax.")]
        if found.is_module:
            objects |= {f"{name}.{inner}": found[str(inner)] for inner in found.exports}
        else:
            objects[name] = found
    return {name: each.final_target if each.is_alias else each for name, each in objects.items()}


def documented_members(owner: griffe.Object) -> dict[str, griffe.Object]:
    """Returns a class's public methods and properties that have docstrings."""
    return {
        name: member
        for name, member in (owner.members if owner.is_class else {}).items()
        if (name == "__call__" or not name.startswith("_"))
        and not member.is_alias
        and member.docstring
    }


def sections(documented: griffe.Object) -> list[tuple[str, object]]:
    """Returns a docstring's (kind, content) pairs. The kind of `Example:` is "example"."""
    if not documented.docstring:
        return []
    parsed = documented.docstring.parse("google", returns_multiple_items=False, warnings=False)
    return [
        (part.value.kind, part.value.description)
        if part.kind.value == "admonition"
        else (part.kind.value, part.value)
        for part in parsed
    ]


def page() -> str:
    objects = public_objects()
    groups = {
        title: [name for name in names.split() if name in objects]
        for title, names in GROUPS.items()
    }
    groups = {title: names for title, names in groups.items() if names}
    if ungrouped := set(objects).difference(*groups.values()):
        raise ValueError(f"Add {sorted(ungrouped)} to GROUPS in docs/make_api.py.")
    rows = [
        f"| {title} | {', '.join(f'[`{name}`](#{_anchor(name)})' for name in names)} |"
        for title, names in groups.items()
    ]
    blocks = [PREAMBLE.format(setup=SETUP), "\n".join(["| Topic | Names |", "|---|---|", *rows])]
    for title, names in groups.items():
        blocks.append(f"## {title}")
        for name in names:
            blocks += _entry("###", f"mmjax.{name}", objects[name])
            for inner, member in documented_members(objects[name]).items():
                blocks += _entry("####", f"{objects[name].name}.{inner}", member)
    return "\n\n".join(block.strip() for block in blocks) + "\n"


def _anchor(name: str) -> str:
    return f"mmjax{name}".replace(".", "").lower()


def _entry(level: str, name: str, documented: griffe.Object) -> Iterator[str]:
    yield f"{level} `{name}`"
    parts = sections(documented)
    # A class whose docstring lists no arguments or attributes is not one that users construct.
    constructed = documented.is_class and {"parameters", "attributes"} & dict(parts).keys()
    if documented.is_function or (constructed and "Protocol" not in map(str, documented.bases)):
        parameters = ", ".join(_parameters(documented))
        if documented.is_function or parameters:
            yield _code(textwrap.fill(f"{name}({parameters})", 100, subsequent_indent="    "))
    for kind, content in parts:
        if kind == "text":
            yield _escaped(content)
        elif kind == "example":
            yield _code(re.sub(r" *# doctest:.*", "", content), "pycon")
        elif kind == "returns":
            yield f"**Returns:** {_item(content[0].name, content[0].description)}"
        elif isinstance(content, str):
            yield f"**{kind.capitalize()}:** {_escaped(content)}"
        else:
            yield f"**{'Arguments' if kind == 'parameters' else kind.capitalize()}:**"
            labels = [getattr(item, "name", None) or str(item.annotation) for item in content]
            yield "\n".join(
                f"- {_item(label, item.description)}"
                for label, item in zip(labels, content, strict=True)
            )


def _parameters(documented: griffe.Object) -> Iterator[str]:
    """Yields the parts of a signature, without annotations."""
    if documented.is_class and "__init__" not in documented.members:
        yield from _fields(documented)
        return
    kinds, starred = griffe.ParameterKind, False
    for parameter in documented.parameters:
        if parameter.kind is kinds.keyword_only and not starred:
            yield "*"
        starred |= parameter.kind in (kinds.keyword_only, kinds.var_positional)
        if stars := {kinds.var_positional: "*", kinds.var_keyword: "**"}.get(parameter.kind):
            yield stars + parameter.name
        elif parameter.name not in ("self", "cls"):
            yield _with_default(parameter.name, parameter.default)


def _fields(owner: griffe.Class) -> Iterator[str]:
    """Yields the signature of a NamedTuple or an Equinox module."""
    for name, field in owner.attributes.items():
        default = field.value
        if isinstance(default, griffe.ExprCall) and str(default.function).endswith("field"):
            default = next(
                (each.value for each in default.arguments if each.name == "default"), None
            )
        if name == "_":
            yield "*"
        elif field.annotation and "property" not in field.labels and not field.is_alias:
            yield _with_default(name, default)


def _with_default(name: str, default: object) -> str:
    # A private constant would mean nothing to a reader.
    return name if default is None else f"{name}={re.sub(r'^_.*', '...', str(default))}"


def _item(name: str, description: str) -> str:
    return (f"`{name}`: " if name else "") + _escaped(" ".join(description.split()))


def _escaped(text: str) -> str:
    """Escapes the stars of shapes such as [batch, *shape], except in code spans."""
    return re.sub(r"`[^`]*`|\*", lambda match: r"\*" if match[0] == "*" else match[0], text)


def _code(text: str, language: str = "python") -> str:
    return f"```{language}\n{text}\n```"


if __name__ == "__main__":
    PAGE.write_text(page())
