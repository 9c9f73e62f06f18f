"""What `improve` is given: checked, split, and with a folder in which its work resumes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float32, PRNGKeyArray, PyTree

from mmjax.errors import UserError
from mmjax.fields import BatchLike, Field, as_state
from mmjax.fitting.bulk import sample_batches
from mmjax.flows.integrate import Grid, time_grid
from mmjax.randomness import derive_seed
from mmjax.sampling.origin import Origin, are_classes
from mmjax.sampling.sampler import Sampler
from mmjax.storage.files import read_record, write_record

_HELD_OUT = 0.15
_MOST_HELD_OUT = 5_000
FEWEST = 16
# An FD of few samples favours those that vary too little, so a cheap flow is judged on more.
_CHEAP, _MORE_IF_CHEAP = 10**7, 5


class Examples(NamedTuple):
    x: Float32[np.ndarray, "count *shape"]
    cond: PyTree | None = None

    @classmethod
    def checked(cls, name: str, x: BatchLike, cond: PyTree | None = None) -> "Examples":
        x, cond = np.asarray(x), jax.tree.map(np.asarray, cond)
        as_state(x[:1] if x.ndim else x)
        if x.ndim < 2:
            raise UserError(f"{name} must be a batch, such as [count, features], not {x.shape}.")
        if any(part.shape[:1] != x.shape[:1] for part in jax.tree.leaves(cond)):
            raise UserError(
                f"Each array of the conditions needs a row for each of {name}'s {len(x)}."
            )
        if any(part.dtype.kind in "OSU" for part in jax.tree.leaves(cond)):
            raise UserError("Conditions must be arrays of numbers, as the velocity takes them.")
        return cls(x, cond)

    def split(self, held_out: bool, count: int) -> tuple["Examples", "Examples"]:
        """Returns up to `count` examples to fit to and, if asked, others. No seed changes them."""
        order = np.random.RandomState(0).permutation(len(self.x))
        held = min(round(_HELD_OUT * len(order)), _MOST_HELD_OUT) if held_out else 0
        return self._take(order[held:][:count]), self._take(order[:held])

    def _take(self, rows: np.ndarray) -> "Examples":
        x, cond = jax.tree.map(itemgetter(rows), tuple(self))
        if not np.isfinite(x).all():
            raise UserError("The examples hold NaN or infinite values. Remove those first.")
        return Examples(x.astype(np.float32, copy=False), cond)


@dataclass(frozen=True)
class Problem:
    """Correctors are fitted to `data`, with samples from `fitting`. Trials start from `judging`."""

    velocity: Field
    data: Examples
    validation: Examples
    fitting: Origin
    judging: Origin
    count: int
    batch_size: int
    seed: int
    folder: Path = Path()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.x.shape[1:]

    @cached_property
    def operations_a_call(self) -> float:
        return self.plain("euler", time_grid(1)).operations_a_call

    def key(self, purpose: str) -> PRNGKeyArray:
        return jax.random.key(derive_seed(self.seed, purpose))

    def plain(self, solver: str, grid: Grid) -> Sampler:
        return Sampler(self.velocity, self.shape, grid, solver, origin=self.judging)

    def samples(self, sampler: Sampler, purpose: str, count: int) -> Examples:
        key = self.key(purpose)
        batches = sample_batches(partial(sampler.draw, key), count, self.batch_size)
        return Examples(np.concatenate(list(batches)), sampler.origin.cond(key, count))

    def share(self, divisor: int) -> int:
        """Returns that part of `count`, but no more samples than there are points to start from."""
        more = _MORE_IF_CHEAP if self.operations_a_call < _CHEAP else 1
        wanted, starts = max(more * self.count // divisor, 2 * FEWEST), self.judging.points
        return wanted if starts is None else min(wanted, len(starts))

    def remember(self, name: str, compute: Callable[[], Any]) -> Any:
        """Returns what `compute` gave, as JSON holds it. It runs once, even across a kill."""
        path = self.folder / f"{name}.json"
        if not path.exists():
            write_record(path, {"value": compute()})
        return read_record(path)["value"]


def pose(
    velocity: Field,
    data: BatchLike,
    cond: PyTree | None,
    source: BatchLike | None,
    validation: Any,
    count: int,
    batch_size: int,
    seed: int,
) -> Problem:
    """Checks and splits the arguments of `improve`."""
    fitted, held = Examples.checked("data", data, cond).split(validation is None, count)
    if validation is not None:
        if isinstance(validation, tuple) != (cond is not None):
            raise UserError(
                "validation= is a pair (examples, conditions) with cond=, else a batch."
            )
        given = Examples.checked("validation", *(validation if cond is not None else [validation]))
        held, _ = given.split(False, count)
    # All the classes, since a rare one may be missing from the examples that are fitted to.
    fitting = judging = Origin(None, cond if are_classes(cond) else fitted.cond)
    parts = {"data": fitted, "validation": held}
    if source is not None:
        paired = cond if np.shape(source)[:1] == np.shape(data)[:1] else None
        first, second = Examples.checked("source", source, paired).split(True, count)
        fitting, judging = (
            Origin(each.x, fitted.cond if paired is None else each.cond) for each in (first, second)
        )
        parts |= {"source": first, "the 15% of source that is held out": second}
    for name, part in parts.items():
        if len(part.x) < FEWEST or part.x.shape[1:] != fitted.x.shape[1:]:
            raise UserError(
                f"improve needs {FEWEST} or more examples of shape {fitted.x.shape[1:]} in {name}, "
                f"but has {part.x.shape}."
            )
    if _layout(held.cond) != _layout(fitted.cond):
        raise UserError("The conditions of validation must have the structure and shapes of cond.")
    return Problem(velocity, fitted, held, fitting, judging, int(count), batch_size, seed)


def _layout(cond: PyTree) -> PyTree:
    return jax.tree.map(lambda rows: str(rows.shape[1:]), cond)
