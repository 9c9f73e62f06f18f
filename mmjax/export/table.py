"""A sampler as a table of coefficients, and the arithmetic that applies it to any library's arrays.

A fixed-step solver and the denoiser corrector are linear in the noise and in the velocities that
they ask for. So each point at which a sampler calls the network, or matches moments, is the
previous such point plus a weighted sum of earlier terms. Term 0 is the noise, and term k is the
result of operation k - 1: a velocity, or a displacement.
"""

import base64
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mmjax import moments
from mmjax.errors import UserError
from mmjax.moments import AnyArray

VERSION = 1

# Pairs of a term's number and its weight.
type Move = Sequence[tuple[int, float]]


class Call(NamedTuple):
    """The velocity at x is x_weight·x + output_weight·network(timestep, input_scale·x)."""

    timestep: float
    input_scale: float
    x_weight: float
    output_weight: float


class Table(NamedTuple):
    """A whole sampler.

    Attributes:
        operations: Each a call of the network, or the parameters of a moments corrector.
        moves: The move before each operation, and one more to the sample. x starts as the noise.
        steps: The values of `num_inference_steps` that stand for this sampler.
        shape: The shape of one state.
        patch: The side of the squares that the pipeline packs into tokens, or 0.
    """

    operations: Sequence[Call | dict[str, np.ndarray]]
    moves: Sequence[Move]
    steps: Sequence[int]
    shape: tuple[int, ...]
    patch: int = 0

    @property
    def calls(self) -> list[Call]:
        return [operation for operation in self.operations if isinstance(operation, Call)]

    @property
    def starts_from_noise(self) -> bool:
        """Whether the network's first input is the noise itself."""
        first = self.operations[0]
        scale = 1 + sum(weight for _, weight in self.moves[0])
        return isinstance(first, Call) and abs(scale * first.input_scale - 1) < 1e-6

    def record(self) -> dict[str, Any]:
        """Returns the table as JSON, with arrays as little-endian float32 in base64."""
        operations = [
            {"call": each._asdict()}
            if isinstance(each, Call)
            else {"moments": {name: _encoded(array) for name, array in each.items()}}
            for each in self.operations
        ]
        return self._asdict() | {"version": VERSION, "operations": operations}

    @classmethod
    def from_record(cls, record: Any) -> "Table":
        if not isinstance(record, dict) or "version" not in record:
            raise UserError(
                "This is not an exported sampler's config. Give DiffusersScheduler.from_pretrained "
                "the folder that sampler.export wrote."
            )
        if record["version"] != VERSION:
            raise UserError("A later version of mmjax exported this scheduler. Upgrade mmjax.")
        try:
            operations = [
                Call(**each["call"])
                if "call" in each
                else {name: _decoded(**array) for name, array in each["moments"].items()}
                for each in record["operations"]
            ]
            moves = [[(int(k), float(weight)) for k, weight in move] for move in record["moves"]]
            table = cls(operations, moves, record["steps"], tuple(record["shape"]), record["patch"])
            early = any(not 0 <= k <= n for n, move in enumerate(moves) for k, _ in move)
            if early or len(moves) != len(operations) + 1 or not table.calls:
                raise ValueError("its moves don't fit its operations")
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"This scheduler is damaged ({error!r}). Export it again.") from error
        return table


class Run:
    """One batch's way through a table. `value` is the network's next input, and last the sample.

    `convert` makes an array of the noise's library, device and dtype from one of NumPy.
    """

    def __init__(
        self, table: Table, noise: AnyArray, convert: Callable[[np.ndarray], AnyArray]
    ) -> None:
        self._table, self._convert = table, convert
        self._last_use = {k: n for n, move in enumerate(table.moves) for k, _ in move}
        self._x, self._index = noise, -1
        self._terms: dict[int, AnyArray] = {}
        self._advance(noise)

    @property
    def finished(self) -> bool:
        return self._index == len(self._table.operations)

    @property
    def value(self) -> AnyArray:
        return self._x if self.finished else self._call.input_scale * self._x

    def step(self, output: AnyArray, change: AnyArray | None = None) -> None:
        """Takes the network's output. `change` is what the caller added to its input, if any."""
        if change is not None:
            self._x = self._x + change / self._call.input_scale
        self._advance(self._call.x_weight * self._x + self._call.output_weight * output)

    @property
    def _call(self) -> Any:
        return self._table.operations[self._index]

    def _advance(self, term: AnyArray) -> None:
        """Adds a term, and goes on to the next call of the network or to the end."""
        self._index += 1
        self._terms[self._index] = term
        for k, weight in self._table.moves[self._index]:
            self._x = self._x + weight * self._terms[k]
        self._terms = {
            k: kept for k, kept in self._terms.items() if self._last_use.get(k, 0) > self._index
        }
        if not self.finished and not isinstance(self._call, Call):
            self._advance(self._displacement(self._call))

    def _displacement(self, params: dict[str, np.ndarray]) -> AnyArray:
        x, shape, patch = self._x, self._table.shape, self._table.patch
        params = {name: self._convert(array) for name, array in params.items()}
        # Export checks its table on states that are not packed.
        if patch and x.ndim == 3:
            return pack(moments.displacement(params, unpack(x, patch, shape)), patch)
        return moments.displacement(params, x)


def pack(x: AnyArray, patch: int) -> AnyArray:
    """From [batch, channels, height, width] to [batch, tokens, channels · patch²]."""
    batch, channels, height, width = x.shape
    x = x.reshape(batch, channels, height // patch, patch, width // patch, patch)
    x = x.swapaxes(1, 2).swapaxes(3, 4).swapaxes(2, 3)
    return x.reshape(batch, -1, channels * patch**2)


def unpack(tokens: AnyArray, patch: int, shape: Sequence[int]) -> AnyArray:
    """The inverse of `pack`, to [batch, *shape]."""
    channels, height, width = shape
    x = tokens.reshape(-1, height // patch, width // patch, channels, patch, patch)
    return x.swapaxes(2, 3).swapaxes(3, 4).swapaxes(1, 2).reshape(-1, *shape)


def _encoded(array: np.ndarray) -> dict[str, Any]:
    content = np.asarray(array, "<f4").tobytes()
    return {"shape": list(array.shape), "base64": base64.b64encode(content).decode()}


def _decoded(**array: Any) -> np.ndarray:
    content = base64.b64decode(array["base64"], validate=True)
    return np.frombuffer(content, "<f4").reshape(array["shape"]).astype(np.float32)
