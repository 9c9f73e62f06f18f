"""Fitted stages of sliced flows: their maps, and their directions' seed and checksum."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from mmjax.errors import UserError
from mmjax.sliced.directions import draw_directions
from mmjax.sliced.pyramid import Stage, as_grid
from mmjax.sliced.stage import FittedStage
from mmjax.sliced.transport import Maps
from mmjax.storage.tensors import Tensors, read_tensors, write_tensors


def write_stages(
    path: Path,
    legs: Sequence[FittedStage],
    shape: tuple[int, ...],
    arrays: Tensors | None = None,
    **record: Any,
) -> None:
    """Stores `legs` for examples of `shape`, with whatever else the caller needs beside them."""
    maps = {str(number): leg.maps._asdict() for number, leg in enumerate(legs)}
    described = [
        leg.stage._asdict()
        | {
            "seed": leg.seed,
            "classes": np.shape(leg.directions.offsets)[-1],
            "checksum": leg.directions.checksum().tolist(),
        }
        for leg in legs
    ]
    write_tensors(
        path, (arrays or {}) | {"maps": maps}, record | {"shape": shape, "legs": described}
    )


def read_stages(path: Path) -> tuple[list[FittedStage], Tensors, dict[str, Any]]:
    """Returns the legs, and the other arrays and values. An array `known` is the legs' mask."""
    if not path.is_file():
        raise UserError(f"There is no file {path}. A saved sliced flow is one safetensors file.")
    arrays, record = read_tensors(path)
    if "legs" not in record:
        raise UserError(f"{path} does not hold a sliced flow.")
    maps, full, legs = arrays.pop("maps", {}), as_grid(record["shape"]), []
    for number, leg in enumerate(record.pop("legs")):
        stage = Stage(as_grid(leg["grid"]), leg["window"], leg["steps"], leg["step_size"])
        directions = draw_directions(leg["seed"], stage, full, leg["classes"])
        if not np.allclose(directions.checksum(), leg["checksum"], rtol=1e-6, atol=1e-3):
            raise UserError(
                f"The seeds in {path} no longer give the directions that it was fitted with. "
                "Load it with the versions of mmjax and NumPy that saved it, or fit it again."
            )
        directions, moves = jax.device_put((directions, Maps(**maps[str(number)])))
        legs.append(FittedStage(stage, tuple(leg["seed"]), directions, moves, arrays.get("known")))
    return legs, arrays, record
