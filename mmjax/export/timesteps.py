"""A tensor of timesteps whose loop can take the first one twice."""

from collections.abc import Callable, Iterator
from typing import Any

import torch


class Timesteps(torch.Tensor):
    """An ordinary tensor, except in a `for` loop, which asks `repeats_first()` after one pass.

    A loop takes the timesteps before it shows whether it calls `scale_model_input`. Where it
    doesn't, and the first input is not the noise itself, it needs that one further pass.
    """

    # Results of operations are plain tensors.
    __torch_function__: Any = torch._C._disabled_torch_function_impl
    repeats_first: Callable[[], bool]

    @classmethod
    def of(cls, values: torch.Tensor, repeats_first: Callable[[], bool]) -> "Timesteps":
        timesteps = values.as_subclass(cls)
        timesteps.repeats_first = repeats_first
        return timesteps

    def __iter__(self) -> Iterator[torch.Tensor]:
        first, *rest = self.unbind()
        yield first
        if self.repeats_first():
            yield first
        yield from rest

    def __deepcopy__(self, memo: dict) -> torch.Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)
