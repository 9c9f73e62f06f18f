"""The sliced corrector: a transport from forward to backward samples, with no network."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, PyTree

from mmjax.correctors import transport
from mmjax.correctors.interface import ChannelsLastMethod, FitContext, Samples
from mmjax.correctors.transport import Transport, from_params, to_params
from mmjax.fields import Batch, Field, Params, Time
from mmjax.metrics.scaling import is_spatial
from mmjax.processes import by_leader
from mmjax.sliced.pyramid import Stage, as_grid, grid_for, level_stages, schedule
from mmjax.sliced.stage import stages_from_params, stages_to_params

# The default is d · n / 50 directions for n examples of dimension d, within the limits below.
_EXAMPLES_PER_DIRECTION = 50
_FEWEST_DIRECTIONS = 2_000
_MOST_DIRECTIONS = 10**6
# Matching the covariance along more axes than this makes images worse.
_MOST_AXES = 64
_EXAMPLES_PER_AXIS = 16
_AFTER_FIRST_MARGINALS = ("stages", "affine", "last_marginals")


@dataclass(frozen=True)
class SlicedCorrector(ChannelsLastMethod):
    """Fits a `Transport` at each time.

    Attributes:
        directions: Of the sliced flow. 0 takes as many as the data supports and the cost allows.
        windows: The sides of the windows that directions lie in. Empty takes a pyramid.
        knots: The quantiles of each 1-D map.
    """

    directions: int = 0
    windows: Sequence[int] = ()
    knots: int = 16

    is_transport: ClassVar[bool] = True
    version: ClassVar[int] = 2

    def fit_channels_last(self, context: FitContext) -> Params:
        spatial, transports = is_spatial(context.data[0]), {}
        for index in range(len(context.times)):
            backward = context.backward(index)
            described, stages, axes = self._layout(context, backward)
            with context.progress("directions", sum(each.directions for each in stages)) as bar:
                fitted = transport.fit(
                    described,
                    context.forward(index),
                    backward,
                    stages,
                    axes=axes,
                    knots=self.knots,
                    spatial=spatial,
                    repeats=context.repeats,
                    seed=[context.seed, index],
                    on_step=bar.update,
                )
            stored = stages_to_params(fitted.stages, context.shape)
            transports[str(index)] = to_params(fitted) | {"stages": stored}
        return {"times": np.float32(context.times), "transports": transports}

    def build_channels_last(self, params: Params) -> Field:
        fields = []
        for index in range(len(params["times"])):
            parts = params["transports"][str(index)]
            stages = stages_from_params(parts["stages"]) if "stages" in parts else ()
            fields.append(from_params("transport", parts | {"stages": stages}).field)
        return fields[0] if len(fields) == 1 else Partial(_nearest_in_time, params["times"], fields)

    def cost(self, context: FitContext) -> float:
        context = context.with_channels_last()
        return self._cost(context, *self._layout(context, context.data))

    def simplified(self, params: Params) -> Params:
        """Ends with the first 1-D maps of the coordinates, which are far harder to overfit."""
        transports = {
            index: {name: parts[name] for name in parts if name not in _AFTER_FIRST_MARGINALS}
            for index, parts in params["transports"].items()
        }
        return params | {"transports": transports}

    def _layout(self, context: FitContext, target: Samples) -> tuple[Transport, list[Stage], int]:
        """Returns what `target` alone decides, the sliced flow's stages, and the affine axes."""
        spatial, size = is_spatial(context.data[0]), math.prod(context.shape)
        # Hosts that round differently could find different modes.
        described = by_leader(partial(transport.describe_data, target, spatial))
        distinct = round(len(target[0]) / context.repeats)
        axes = min(_MOST_AXES, size, -(-min(context.count, distinct) // _EXAMPLES_PER_AXIS))
        directions = self.directions or _default_directions(size, context.count, distinct, spatial)
        least = self._cost(context, described, [], axes)
        while directions and least < context.max_cost:
            if self.windows:
                grid = as_grid(context.shape)
                stages = level_stages(grid, self.windows, directions, context.count)
            else:
                grid = grid_for(context.shape, spatial)
                stages = schedule(grid, math.ceil(directions), context.count)
            if (cost := self._cost(context, described, stages, axes)) <= context.max_cost:
                return described, stages, axes
            if all(stage.steps == 1 for stage in stages):
                break
            directions *= 0.97 * (context.max_cost - least) / (cost - least)
        return described, [], axes

    def _cost(
        self, context: FitContext, described: Transport, stages: list[Stage], axes: int
    ) -> float:
        blank = transport.blank(described, context.data[1], stages, axes, self.knots)
        return context.cost_of(blank.field)


def _default_directions(size: int, particles: int, distinct: int, spatial: bool) -> float:
    """`size` is the data's dimension, and `distinct` the number of its distinct examples."""
    if (examples := min(particles, 2 * distinct)) < size:
        # A sliced flow would fit the examples' sampling noise, and add it to new samples.
        return 0
    # A small table would be memorised from more than one direction for two rows.
    fewest = min(_FEWEST_DIRECTIONS, math.inf if spatial else distinct / 2)
    return np.clip(size * examples / _EXAMPLES_PER_DIRECTION, fewest, _MOST_DIRECTIONS)


def _nearest_in_time(
    times: Float[Array, " times"], fields: Sequence[Field], t: Time, x: Batch, *cond: PyTree
) -> Batch:
    return jax.lax.switch(jnp.abs(times - t).argmin(), fields, t, x, *cond)
