"""The file of a sliced flow's fitted stages."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmjax.errors import UserError
from mmjax.sliced.params import stages_from_params, stages_to_params
from mmjax.sliced.stage import FittedStage
from mmjax.storage.tensors import Tensors, read_tensors, write_tensors


def write_stages(
    path: Path,
    stages: Sequence[FittedStage],
    shape: tuple[int, ...],
    arrays: Tensors | None = None,
    **record: Any,
) -> None:
    """Stores `stages` for examples of `shape`, with the caller's other arrays and values."""
    params = stages_to_params(stages, shape)
    write_tensors(path, (arrays or {}) | {"maps": params.pop("maps")}, record | params)


def read_stages(path: Path) -> tuple[list[FittedStage], Tensors, dict[str, Any]]:
    """Returns the stages, and the other arrays and values. An array `known` is the stages' mask."""
    if not path.is_file():
        raise UserError(f"There is no file {path}. A saved sliced flow is one safetensors file.")
    arrays, record = read_tensors(path)
    if "legs" not in record:
        raise UserError(f"{path} does not hold a sliced flow.")
    params = record | {"maps": arrays.pop("maps", {})}
    return stages_from_params(params, arrays.get("known")), arrays, record
