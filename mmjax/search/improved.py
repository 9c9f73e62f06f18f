"""The sampler that `improve` returns, and its file."""

import ast
from dataclasses import dataclass, field
from operator import itemgetter
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from mmjax.correctors.transport import Transport
from mmjax.errors import UserError
from mmjax.fields import Field
from mmjax.flows.flow import retraced
from mmjax.pretrained.user import UserFlow
from mmjax.sampling.sampler import Sampler
from mmjax.sampling.source import SourceDistribution
from mmjax.search.corrections import TRANSPORTS, correctors
from mmjax.search.findings import Findings
from mmjax.search.fingerprint import Fingerprint
from mmjax.search.trials import Entry, Plan, with_plan
from mmjax.storage.paths import as_path
from mmjax.storage.sliced import read_stages, write_stages
from mmjax.storage.tensors import Tensors, check_replaceable, read_tensors, write_tensors
from mmjax.storage.transports import transport_arrays, transport_from

# The conditions at which the fingerprint was taken.
_PROBED = "probed"


@dataclass(frozen=True, eq=False)
class Improved(Sampler):
    """A sampler that knows how it was found, and can be saved."""

    plan: Plan = field(kw_only=True)
    transport: Transport | None = field(kw_only=True)
    findings: Findings = field(kw_only=True)
    fingerprint: Fingerprint = field(kw_only=True)

    @classmethod
    def of(
        cls,
        plain: Sampler,
        plan: Plan,
        transport: Transport | None,
        findings: Findings,
        fingerprint: Fingerprint | None = None,
    ) -> "Improved":
        transport = transport if any(entry.corrector in TRANSPORTS for entry in plan) else None
        sampler = with_plan(plain, correctors(plain.velocity, transport), plan)
        # Taken now: by the time of saving, the flow may have other weights.
        known = fingerprint or Fingerprint.of(plain.velocity, plain.shape, plain.source.conditions)
        return cls(
            **vars(sampler), plan=plan, transport=transport, findings=findings, fingerprint=known
        )

    def save(self, path: str | Path, *, with_data: bool = False) -> None:
        """Writes one safetensors file, without the flow. It replaces no file but a sampler's.

        Args:
            path: Where to write.
            with_data: Also store the source points and conditions that `improve` was given, to
                draw from when none are passed. Classes and their frequencies are always stored.
        """
        check_replaceable(as_path(path), "sampler", "findings")
        origin = self.source if with_data else self.source.without_data()
        transport = self.transport
        arrays = _given_arrays(origin, self.fingerprint)
        arrays |= transport_arrays(transport) if transport else {}
        write_stages(
            as_path(path),
            transport.legs if transport else [],
            self.shape,
            arrays,
            solver=self.solver,
            grid=np.asarray(self.grid).tolist(),
            plan=self.plan,
            findings=self.findings.record(),
            conditions=as_literal(origin.conditions),
            probe=self.fingerprint.outputs,
        )


def load_improved(path: Path, velocity: Field, check_flow: bool = True) -> Improved:
    velocity = retraced(velocity)
    if "findings" not in read_tensors(path)[1]:
        raise UserError(f"{path} is not a sampler that improve returned.")
    legs, arrays, record = read_stages(path)
    shape, (origin, fingerprint) = tuple(record["shape"]), _read_given(arrays, record)
    if check_flow and not fingerprint.matches(velocity, shape):
        raise UserError(
            f"{path} was fitted to another flow: this velocity gives other outputs. "
            "Pass the one that improve was given, with the same weights, or call improve again. "
            "If it only rounds otherwise on this device, pass check_flow=False."
        )
    plain = Sampler(velocity, shape, np.array(record["grid"]), record["solver"], source=origin)
    plan = tuple(Entry(*entry) for entry in record["plan"])
    stored, transport = record["findings"], transport_from(legs, arrays)
    named = isinstance(stored, dict)
    findings = Findings.from_record(stored) if named else Findings.from_format_1(stored, bool(plan))
    # One that was taken at the user's own rows is taken anew, so that `save` leaves those out.
    at_own_rows = origin.conditions is not None and _PROBED not in arrays
    return Improved.of(plain, plan, transport, findings, None if at_own_rows else fingerprint)


def copy_without_data(path: Path, out: Path) -> None:
    """Copies a run's sampler, whose only conditions are classes, without any source points."""
    arrays, record = read_tensors(path)
    origin, fingerprint = _read_given(arrays, record)
    write_tensors(out, arrays | _given_arrays(origin.without_data(), fingerprint), record)


def _given_arrays(origin: SourceDistribution, fingerprint: Fingerprint) -> Tensors:
    """Returns the arrays that come from the user's source points and conditions."""
    arrays: Tensors = {} if origin.points is None else {"points": origin.points}
    for name, cond in [("conditions", origin.conditions), (_PROBED, fingerprint.cond)]:
        arrays[name] = {str(number): rows for number, rows in enumerate(jax.tree.leaves(cond))}
    return arrays


def _read_given(arrays: Tensors, record: dict[str, Any]) -> tuple[SourceDistribution, Fingerprint]:
    def rows_of(name: str) -> PyTree:
        return jax.tree.map(lambda n: arrays[name][str(n)], ast.literal_eval(record["conditions"]))

    conditions = rows_of("conditions")
    # Format 1 also allows a fingerprint that was taken at the first and last conditions.
    ends = rows_of(_PROBED) if _PROBED in arrays else jax.tree.map(itemgetter([0, -1]), conditions)
    origin = SourceDistribution(arrays.get("points"), conditions, shuffle=False)
    return origin, Fingerprint(ends, record["probe"])


def probe(velocity: Field, shape: tuple[int, ...], origin: SourceDistribution) -> list[float]:
    return UserFlow("the caller", velocity).probe(shape, origin.conditions)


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
