"""Compiled methods that don't keep a model's weights alive in JAX's caches."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import torch

from mmjax.errors import UserError


@dataclass(frozen=True, eq=False)
class _Program:
    owner: weakref.ref
    function: Callable[..., Any]


@jax.tree_util.register_pytree_node_class
class Compiled:
    """A method under jit, as a pytree with no leaves.

    JAX's caches keep a pytree's structure and a traced function for good. Those hold the method's
    owner only weakly, so a model is freed with the last flow that uses it. The method's `self` is
    a weak proxy, and no closure in it may hold a bound method, which would be a strong reference.
    """

    def __init__(self, owner: Any, program: _Program) -> None:
        self._owner, self._program = owner, program

    @classmethod
    def of(cls, method: Any) -> "Compiled":
        owner = method.__self__
        function = jax.jit(partial(method.__func__, weakref.proxy(owner)))
        return cls(owner, _Program(weakref.ref(owner), function))

    def __call__(self, *arguments: Any) -> Any:
        if any(isinstance(leaf, torch.Tensor) for leaf in jax.tree.leaves(arguments)):
            raise UserError(
                "A flow takes NumPy or JAX arrays, and gives its model tensors. "
                "Pass tensor.cpu().numpy(), also for cond=."
            )
        return self._program.function(*arguments)

    def __deepcopy__(self, memo: dict) -> "Compiled":
        return self

    def tree_flatten(self) -> tuple[tuple[()], _Program]:
        return (), self._program

    @classmethod
    def tree_unflatten(cls, program: _Program, leaves: Any) -> "Compiled":
        return cls(program.owner(), program)
