"""The sampler that `improve` returns, and its file."""

import ast
from dataclasses import dataclass, field
from pathlib import Path

import jax
import numpy as np
from jaxtyping import PyTree

from mmjax.errors import UserError
from mmjax.fields import Field, hashable
from mmjax.fitting.improve.corrections import TRANSPORT, correctors
from mmjax.fitting.improve.findings import Findings
from mmjax.fitting.improve.transport import Transport
from mmjax.fitting.trials import Entry, Plan, with_plan
from mmjax.pretrained.own import OwnFlow, same_outputs
from mmjax.sampling.origin import Origin
from mmjax.sampling.sampler import Sampler
from mmjax.storage.legs import read_legs, write_legs
from mmjax.storage.paths import as_path
from mmjax.storage.tensors import Tensors, read_tensors


@dataclass(frozen=True, eq=False)
class Improved(Sampler):
    """A sampler that knows how it was found, and can be saved."""

    plan: Plan = field(kw_only=True)
    transport: Transport | None = field(kw_only=True)
    findings: Findings = field(kw_only=True)

    @classmethod
    def of(
        cls, plain: Sampler, plan: Plan, transport: Transport | None, findings: Findings
    ) -> "Improved":
        transport = transport if any(entry.corrector == TRANSPORT for entry in plan) else None
        sampler = with_plan(plain, correctors(plain.velocity, transport), plan)
        return cls(**vars(sampler), plan=plan, transport=transport, findings=findings)

    def save(self, path: str | Path) -> None:
        """Writes one safetensors file, which holds all but the flow."""
        origin, transport = self.origin, self.transport
        conditions = enumerate(jax.tree.leaves(origin.conditions))
        arrays: Tensors = {"conditions": {str(number): rows for number, rows in conditions}}
        arrays |= transport.arrays if transport else {}
        arrays |= {} if origin.points is None else {"points": origin.points}
        write_legs(
            as_path(path),
            transport.legs if transport else [],
            self.shape,
            arrays,
            solver=self.solver,
            grid=np.asarray(self.grid).tolist(),
            plan=self.plan,
            findings=self.findings,
            conditions=as_literal(origin.conditions),
            probe=probe(self.velocity, self.shape, origin),
        )


def load_improved(path: Path, velocity: Field, check_flow: bool = True) -> Improved:
    velocity = hashable(velocity)
    if "findings" not in read_tensors(path)[1]:
        raise UserError(f"{path} is not a sampler that improve returned.")
    legs, arrays, record = read_legs(path)
    shape, places = tuple(record["shape"]), ast.literal_eval(record["conditions"])
    conditions = jax.tree.map(lambda place: arrays["conditions"][str(place)], places)
    origin = Origin(arrays.get("points"), conditions, shuffle=False)
    if check_flow and not same_outputs(probe(velocity, shape, origin), record["probe"]):
        raise UserError(
            f"{path} was fitted to another flow: this velocity gives other outputs. "
            "Pass the one that improve was given, with the same weights, or call improve again. "
            "If it only rounds otherwise on this device, pass check_flow=False."
        )
    plain = Sampler(velocity, shape, np.array(record["grid"]), record["solver"], origin=origin)
    plan = tuple(Entry(*entry) for entry in record["plan"])
    findings = Findings.from_record(record["findings"])
    return Improved.of(
        plain, plan, Transport.stored(legs, arrays) if "affine" in arrays else None, findings
    )


def probe(velocity: Field, shape: tuple[int, ...], origin: Origin) -> list[float]:
    return OwnFlow("the caller", velocity).probe(shape, origin.conditions)


def as_literal(conditions: PyTree) -> str:
    """Describes a pytree's structure as text that is read back without running code."""
    leaves, structure = jax.tree.flatten(conditions)
    text = repr(jax.tree.unflatten(structure, range(len(leaves))))
    try:
        ast.literal_eval(text)
    except (ValueError, SyntaxError):
        raise UserError(
            f"A saved sampler's conditions must be arrays in dicts, lists or tuples, not {text}."
        ) from None
    return text
