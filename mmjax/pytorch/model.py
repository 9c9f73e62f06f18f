"""A PyTorch function of `(t, x, *cond)` as a JAX field whose FLOPs are known."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
from jaxtyping import PyTree

from mmjax.errors import UserError
from mmjax.fields import Batch, Field, Time, as_state
from mmjax.pytorch.callback import ONE_AT_A_TIME, call_torch
from mmjax.pytorch.compiled import Compiled
from mmjax.pytorch.flops import counting_flops
from mmjax.sampling.cost import declare_flops

# More than 1, so that a mistake in broadcasting shows.
_TRIAL_BATCH = 2


class _Trial(NamedTuple):
    """What one call showed: the FLOPs of a sample, and the dtype in which the model takes t."""

    flops: float
    time_dtype: torch.dtype


class TorchModel:
    """Calls `function` on the device and in the dtype of `modules`, as they are at each call."""

    def __init__(
        self,
        function: Callable[..., Any],
        modules: Sequence[torch.nn.Module],
        flops: float | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        self._function, self._modules, self._flops = function, modules, flops
        self._device, self._dtype = device, dtype
        self._trials: dict[str, _Trial] = {}

    def field(self) -> Field:
        return Compiled.of(self._traced)

    def _traced(self, t: Time, x: Batch, *cond: PyTree) -> Batch:
        x = as_state(x)
        if x.ndim == 0 or jnp.size(t) != 1:
            raise UserError(
                f"A PyTorch flow takes one time and a batch, not shapes {jnp.shape(t)}, {x.shape}."
            )
        for rows in jax.tree.leaves(cond):
            if rows.shape[:1] != x.shape[:1]:
                raise UserError(
                    f"cond= has an array of shape {rows.shape}, but there are {len(x)} samples. "
                    "Give a row for each."
                )
        layout = str(jax.tree.map(lambda rows: f"{rows.dtype}{rows.shape[1:]}", (x, cond)))
        if layout not in self._trials:
            self._trials[layout] = self._try((x, *cond))
        flops, time_dtype = self._trials[layout]

        def call(t: Time, *batched: PyTree) -> Batch:
            return call_torch(
                lambda *given: self._call(time_dtype, *given), x.shape[1:], t, batched
            )

        return declare_flops(call, flops)(jnp.asarray(t, x.dtype).reshape(()), x, *cond)

    def _try(self, batched: tuple[PyTree, ...]) -> _Trial:
        """Calls the model while JAX traces, which is when its errors can reach the user whole."""
        zeros = jax.tree.map(_zeros_like_rows, batched)
        shape, failures = tuple(zeros[0].shape[1:]), []
        # Half precision has three digits, so t is rounded to it only for a model that insists.
        own = self._placement(zeros[0])[1]
        for time_dtype in dict.fromkeys([torch.promote_types(own, torch.float32), own]):
            try:
                with ONE_AT_A_TIME, torch.inference_mode():
                    call = partial(self._call, time_dtype, torch.tensor(0.5), zeros)
                    flops = self._flops or counting_flops(call)[1] / _TRIAL_BATCH
                    if self._flops:
                        call()
                break
            except UserError:
                raise
            except Exception as error:
                failures.append(error)
        else:
            given = "t, x, cond" if len(batched) > 1 else "t, x"
            raise UserError(
                f"The model failed when called with ({given}), for a scalar t and a batch x of "
                f"examples of shape {shape}: {failures[-1]!r:.400}"
            ) from failures[-1]
        if not self._flops and flops < math.prod(shape):
            raise UserError(
                "This model does its work outside PyTorch's operators, where it can't be counted. "
                "Declare the FLOPs of one sample, with from_torch(..., flops=)."
            )
        return _Trial(flops, time_dtype)

    def _call(self, time_dtype: torch.dtype, t: torch.Tensor, batched: PyTree) -> torch.Tensor:
        device, dtype = self._placement(batched[0])

        def placed(rows: torch.Tensor) -> torch.Tensor:
            # Embeddings and one_hot want int64. A copy, since a model may write to its input.
            own = dtype if rows.is_floating_point() else torch.int64
            return rows.to(device, torch.bool if rows.dtype == torch.bool else own, copy=True)

        with evaluating(self._modules):
            out = self._function(
                t.to(device, time_dtype, copy=True), *jax.tree.map(placed, batched)
            )
        # diffusers' models return a record.
        out = getattr(out, "sample", out)
        if not isinstance(out, torch.Tensor) or out.shape != batched[0].shape:
            found = tuple(out.shape) if isinstance(out, torch.Tensor) else type(out).__name__
            raise UserError(
                f"The model must return a tensor of x's shape, {tuple(batched[0].shape)}, "
                f"but returned {found}."
            )
        return out

    def _placement(self, x: torch.Tensor) -> tuple[torch.device, torch.dtype]:
        """Returns the given device and dtype, or else the weights', or else the CPU and x's."""
        tensors = (chain(module.parameters(), module.buffers()) for module in self._modules)
        weights = (each for each in chain(*tensors) if each.is_floating_point())
        like = next(weights, torch.empty(0, dtype=x.dtype, device="cpu"))
        return self._device or like.device, self._dtype or like.dtype


def _zeros_like_rows(rows: jax.Array) -> torch.Tensor:
    return torch.zeros((_TRIAL_BATCH, *rows.shape[1:]), dtype=getattr(torch, rows.dtype.name))


@contextmanager
def evaluating(modules: Sequence[torch.nn.Module]) -> Iterator[None]:
    """Puts the modules in eval mode, and afterwards gives each layer its own mode back."""
    training = [layer for module in modules for layer in module.modules() if layer.training]
    try:
        for layer in training:
            layer.training = False
        yield
    finally:
        for layer in training:
            layer.training = True


def modules_in(function: Any) -> list[torch.nn.Module]:
    """Returns the module itself, or those that a function names, holds or is a method of."""
    found, seen, waiting = [], set(), [function]
    while waiting:
        value = waiting.pop(0)
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, torch.nn.Module):
            found.append(value)
        elif isinstance(value, partial):
            waiting += [value.func, *value.args, *value.keywords.values()]
        elif inspect.ismethod(value):
            waiting += [value.__self__, value.__func__]
        elif inspect.isfunction(value):
            names = inspect.getclosurevars(value)
            waiting += [*names.nonlocals.values(), *names.globals.values()]
            waiting += value.__defaults__ or ()
        elif not (inspect.ismodule(value) or inspect.isclass(value)):
            # Such as a pipeline, whose modules are its attributes.
            held = getattr(value, "__dict__", {}).values()
            waiting += [each for each in held if isinstance(each, torch.nn.Module)]
    return found
