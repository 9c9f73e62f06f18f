"""Fitted stages as named values. The directions are stored as their seed and a checksum."""

from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import ArrayLike, Bool

from mmjax.errors import UserError
from mmjax.fields import Params
from mmjax.sliced.directions import draw_directions
from mmjax.sliced.pyramid import Stage, as_grid
from mmjax.sliced.stage import FittedStage
from mmjax.sliced.transport import Maps


def stages_to_params(stages: Sequence[FittedStage], shape: tuple[int, ...]) -> Params:
    """`shape` is that of an example. "legs" is the stored name of the stages."""
    described = [
        each.stage._asdict()
        | {
            "seed": each.seed,
            "classes": np.shape(each.directions.offsets)[-1],
            "checksum": each.directions.checksum().tolist(),
        }
        for each in stages
    ]
    maps = {str(number): each.maps._asdict() for number, each in enumerate(stages)}
    return {"shape": shape, "legs": described, "maps": maps}


def stages_from_params(
    params: Params, known: Bool[ArrayLike, "*shape"] | None = None
) -> list[FittedStage]:
    full, stages = as_grid(params["shape"]), []
    for number, each in enumerate(params["legs"]):
        stage = Stage(as_grid(each["grid"]), each["window"], each["steps"], each["step_size"])
        directions = draw_directions(each["seed"], stage, full, each["classes"])
        if not np.allclose(directions.checksum(), each["checksum"], rtol=1e-6, atol=1e-3):
            raise UserError(
                "The seeds of this sliced flow no longer give the directions that it was fitted "
                "with. Load it with the versions of mmjax and NumPy that saved it, or fit it again."
            )
        directions, maps = jax.device_put((directions, Maps(**params["maps"][str(number)])))
        stages.append(FittedStage(stage, tuple(each["seed"]), directions, maps, known))
    return stages
