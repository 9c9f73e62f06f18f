"""What a corrector method is, what it is fitted to, and the fitted result."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jax
import numpy as np
from jaxtyping import Float, PyTree

from mmjax.fields import TO_CHANNELS_FIRST, TO_CHANNELS_LAST, Batch, Field, Params, Time, transposed
from mmjax.flows.flow import Flow
from mmjax.metrics.scaling import is_channels_first
from mmjax.sampling.cost import cost_of
from mmjax.sampling.spec import SamplerSpec
from mmjax.sliced.conditions import Conditions

# Points, and their conditions or None.
type Samples = tuple[Float[np.ndarray, "count *shape"], PyTree]


@dataclass(frozen=True)
class FitContext:
    """What `CorrectorMethod.fit` is given. The marginals are solved when they are first asked for.

    Attributes:
        flow: The frozen flow.
        times: The times at which the corrector will be applied.
        backward: `backward(n)` is `(x, cond)`: real examples, pulled back to `times[n]`.
        forward: `forward(n)` is `(x, cond)`: noise, pushed forward to `times[n]`.
        data: `(x, cond)`, the real examples themselves, as NumPy arrays like those.
        count: The number of forward samples.
        repeats: How often a real example occurs in the data, on average.
        conditions: Encodes any `cond` as a class and a row of numbers.
        max_cost: The most that one correction should cost, in evaluations of the flow.
        seed: For any random choices.
        train: `train(network, loss, settings, sides, prepare)` trains a Linen module on batches
            of the marginals, and returns its weights.
        progress: `progress(unit, total)` opens a tqdm progress bar.

    Example:
        >>> class Shift(mmjax.CorrectorMethod):
        ...     def fit(self, context):
        ...         (real, _), (fake, _) = context.backward(-1), context.forward(-1)
        ...         return {"shift": real.mean(axis=0) - fake.mean(axis=0)}
    """

    flow: Flow
    times: Float[np.ndarray, " times"]
    backward: Callable[[int], Samples]
    forward: Callable[[int], Samples]
    data: Samples
    count: int
    repeats: float
    conditions: Conditions
    max_cost: float
    seed: int
    train: Callable[..., PyTree]
    progress: Callable[[str, int], AbstractContextManager[Any]]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one `x`."""
        return self.data[0].shape[1:]

    def with_channels_last(self) -> "FitContext":
        """Returns this context for a method that needs images as [height, width, channels].

        It is this context itself, unless examples have their channels first.
        """
        if not is_channels_first(self.shape):
            return self

        def moved(samples: Samples) -> Samples:
            return samples[0].transpose(TO_CHANNELS_LAST), samples[1]

        def train(network: Any, loss: Any, settings: Any, sides: Any, prepare: Any) -> PyTree:
            def prepare_moved(rng: Any, batch: tuple[Any, ...]) -> tuple[Any, ...]:
                t, *rest = batch
                states = (x.transpose(TO_CHANNELS_LAST) for x in rest[: len(sides)])
                return prepare(rng, (t, *states, *rest[len(sides) :]))

            return self.train(network, loss, settings, sides, prepare_moved, context.shape)

        context = replace(
            self,
            flow=self.flow.wrapped(lambda velocity: transposed(velocity, TO_CHANNELS_FIRST)),
            backward=lambda time: moved(self.backward(time)),
            forward=lambda time: moved(self.forward(time)),
            data=moved(self.data),
            train=train,
        )
        return context

    def cost_of(self, corrector: Field) -> float:
        """Returns the FLOPs of one call of `corrector`, in evaluations of the flow."""
        return cost_of(corrector, self.flow, self.shape, self.data[1])


@dataclass(frozen=True)
class CorrectorMethod:
    """A way to fit a corrector. A subclass defines `fit` and `build`.

    To give it settings, make the subclass a frozen dataclass whose fields are JSON values.

    Attributes:
        is_transport: The displacement takes forward samples all the way to backward ones, so
            alpha = 1 is its natural size, and `improve` fits it at t = 1.
        single_time: It can be fitted for one time only.
        adds_classes: It takes a class as `cond`, while the flow takes none.
        sides: The marginals that `fit` reads, so that a run can check its disk space first.
        version: Raise it when `fit` changes, so that a workdir's earlier fit is not reused.

    Example:
        >>> class Shrink(mmjax.CorrectorMethod):
        ...     def fit(self, context):
        ...         return {"mean": context.data[0].mean(axis=0)}
        ...
        ...     def build(self, params, flow):
        ...         return lambda t, x, cond=None: params["mean"] - x
        >>> mmjax.fit_corrector(Shrink(), velocity, data, key=key, steps=4)(1.0, x0).shape
        (64, 2)
    """

    is_transport: ClassVar[bool] = False
    single_time: ClassVar[bool] = False
    adds_classes: ClassVar[bool] = False
    sides: ClassVar[tuple[str, ...]] = ("backward", "forward")
    version: ClassVar[int] = 1

    def fit(self, context: FitContext) -> Params:
        """Returns the fitted parameters, as nested dicts of arrays and JSON values."""
        raise NotImplementedError

    def build(self, params: Params, flow: Flow) -> Field:
        """Returns the displacement: `corrector(t, x)`, or `corrector(t, x, cond)`."""
        raise NotImplementedError

    def cost(self, context: FitContext) -> float:
        """Returns the cost that `improve` reserves for one correction, before it is fitted."""
        return min(1.0, context.max_cost)

    def nfe(self, flow: Flow) -> int:
        """Returns the network evaluations in one correction, as a run's table shows them."""
        return 0

    def alpha_range(self) -> tuple[float, float]:
        """Returns the lowest and the highest alpha that tuning may try."""
        return (0.0, 1.0) if self.is_transport else (-math.inf, math.inf)

    def simplified(self, params: Params) -> Params | None:
        """Returns the parameters of a simpler transport that `improve` should also try, if any."""
        return None


@dataclass(frozen=True)
class ChannelsLastMethod(CorrectorMethod):
    """A method that is written for images with their channels last, and serves either layout."""

    def fit(self, context: FitContext) -> Params:
        params = self.fit_channels_last(context.with_channels_last())
        return params | {"channels_first": is_channels_first(context.shape)}

    def build(self, params: Params, flow: Flow) -> Field:
        field = self.build_channels_last(params)
        return transposed(field, TO_CHANNELS_LAST) if params.get("channels_first") else field

    def fit_channels_last(self, context: FitContext) -> Params:
        raise NotImplementedError

    def build_channels_last(self, params: Params) -> Field:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Corrector:
    """A fitted corrector. Calling it, as `corrector(t, x)`, returns the displacement of `x`.

    Attributes:
        method: The `CorrectorMethod`, with its settings.
        params: What the method's `fit` returned.
        field: What its `build` returned.
        base: The solver and time steps that it was fitted for.
        steps: The indices of the times that it was fitted for.

    Example:
        >>> corrector = mmjax.fit_corrector("denoiser", velocity, data, key=key, steps=4)
        >>> corrector.steps, corrector(1.0, x0).shape
        ((0, 1, 2, 3, 4), (64, 2))
    """

    method: CorrectorMethod
    params: Params
    field: Field
    base: SamplerSpec
    steps: tuple[int, ...]

    def __call__(self, t: Time, x: Batch, *cond: PyTree) -> Batch:
        return self.field(t, x, *cond)

    def __repr__(self) -> str:
        return f"Corrector({self.method}, for {self.base.solver_name} at steps {self.steps})"


jax.tree_util.register_pytree_node(
    Corrector,
    lambda corrector: ([corrector.field], corrector),
    lambda corrector, leaves: replace(corrector, field=leaves[0]),
)
