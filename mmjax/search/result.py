"""The sampler that `improve` returns, and its file."""

import ast
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import jax
from jaxtyping import PyTree

from mmjax.correctors import CORRECTORS
from mmjax.correctors.interface import Corrector
from mmjax.errors import UserError
from mmjax.fields import Field, Params
from mmjax.flows.fingerprint import fingerprint, same_fingerprint, typical_rows
from mmjax.flows.flow import Flow, retraced
from mmjax.sampling.sampler import Sampler
from mmjax.sampling.source import SourceDistribution
from mmjax.sampling.spec import SamplerSpec
from mmjax.search.fitting import get_method, method_name
from mmjax.search.search import Findings
from mmjax.solvers import SOLVERS
from mmjax.storage import format_1
from mmjax.storage.paths import as_path
from mmjax.storage.tensors import check_replaceable, read_params, read_tensors, write_params


@dataclass(frozen=True, eq=False, kw_only=True)
class ImprovedSampler(Sampler):
    """What `improve` returns: a `Sampler` that knows how it was found, and can be saved.

    Attributes:
        findings: The `Findings` of the search.
        spec: Its solver, time steps and corrections, with the correctors by name.
        correctors: The fitted correctors that it uses, by those names.

    Example:
        >>> quick = {"budget": 1, "count": 200, "solvers": ["euler"], "correctors": []}
        >>> sampler = mmjax.improve(velocity, data, key=key, **quick)  # doctest: +SKIP
        >>> sampler.save("sampler.safetensors")  # doctest: +SKIP
    """

    findings: Findings
    spec: SamplerSpec
    correctors: Mapping[str, Corrector]
    _fingerprint: Params = field(repr=False)

    @classmethod
    def of(
        cls,
        spec: SamplerSpec,
        flow: Flow,
        shape: tuple[int, ...],
        source: SourceDistribution,
        correctors: Mapping[str, Corrector],
        findings: Findings,
        budget: float | None,
        plain_times: Mapping[str, Sequence[float]],
        known_by: Params | None = None,
    ) -> "ImprovedSampler":
        used = {each.corrector: correctors[each.corrector] for each in spec.corrections}
        # Taken now, because the flow may have other weights by the time of saving.
        if known_by is None:
            cond = jax.tree.map(typical_rows, source.conditions)
            outputs = fingerprint(flow, shape, cond, must_be_finite=False)
            known_by = {"outputs": outputs, "conditions": _numbered(cond)}
        parts: Params = vars(spec.build(flow, shape, source, used))
        parts |= {"budget": budget, "plain_times": plain_times}
        return cls(**parts, findings=findings, spec=spec, correctors=used, _fingerprint=known_by)

    def save(self, path: str | Path, *, with_data: bool = False) -> None:
        """Writes one safetensors file, without the flow. It replaces no file but a sampler's.

        Args:
            path: Where to write.
            with_data: Also store the source points and conditions that `improve` was given, to
                draw from when none are passed. Classes and their frequencies are always stored.
        """
        check_replaceable(as_path(path), "sampler", "findings")
        source = self.source if with_data else self.source.without_data()
        correctors = {
            name: {
                "method": method_name(each.method),
                "settings": asdict(each.method),
                "params": each.params,
            }
            for name, each in self.correctors.items()
        }
        saved = {
            "sampler": self.spec.record(),
            "shape": self.shape,
            "budget": self.budget and float(self.budget),
            "plain_times": self.plain_times,
            "findings": self.findings.record(),
            "correctors": correctors,
            "source": _source_params(source),
            "conditions_structure": conditions_structure(source.conditions),
            "fingerprint": self._fingerprint,
        }
        write_params(as_path(path), saved)


def load_improved(path: Path, velocity: Field, check_flow: bool = True) -> ImprovedSampler:
    flow, saved = retraced(velocity), _read(path)
    shape, source, known_by = tuple(saved["shape"]), _source(saved), saved["fingerprint"]
    methods = [each["method"] for each in saved["correctors"].values()]
    for table, known, names in [
        ("SOLVERS", list(SOLVERS), [saved["sampler"]["solver"]]),
        ("CORRECTORS", list(CORRECTORS), methods),
    ]:
        if missing := [name for name in names if name not in known]:
            raise UserError(f"{path} uses {missing[0]!r:.80}. Add that to mmjax.{table} first.")
    cond = _conditions(saved, known_by["conditions"])
    if check_flow and not same_fingerprint(
        fingerprint(flow, shape, cond, must_be_finite=False), known_by["outputs"]
    ):
        raise UserError(
            f"{path} was fitted to another flow: this velocity gives other outputs. "
            "Pass the one that improve was given, with the same weights, or call improve again. "
            "If it only rounds differently on this device, pass check_flow=False."
        )
    spec, correctors = SamplerSpec.from_record(saved["sampler"]), {}
    for name, each in saved["correctors"].items():
        method, params = get_method(each["method"], **each["settings"]), each["params"]
        steps = tuple(sorted({c.step for c in spec.corrections if c.corrector == name}))
        base = spec.with_corrections()._replace(restart=False)
        correctors[name] = Corrector(method, params, method.build(params, flow), base, steps)
    # Format 1 took its fingerprint at two of the user's own rows, which `save` must leave out.
    has_rows = any(map(len, saved["source"]["conditions"].values()))
    findings = Findings.from_record(saved["findings"])
    return ImprovedSampler.of(
        spec,
        flow,
        shape,
        source,
        correctors,
        findings,
        saved["budget"],
        saved["plain_times"],
        None if has_rows else known_by,
    )


def copy_without_data(path: Path, out: Path) -> None:
    """Copies a run's sampler, whose only conditions are classes, without any source points."""
    saved = _read(path)
    write_params(out, saved | {"source": _source_params(_source(saved).without_data())})


def conditions_structure(conditions: PyTree) -> str:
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


def _read(path: Path) -> Params:
    if "findings" not in (record := read_tensors(path)[1]):
        raise UserError(f"{path} is not a sampler that improve returned.")
    return read_params(path) if "sampler" in record else format_1.read_sampler(path)


def _source_params(source: SourceDistribution) -> Params:
    return {"points": source.points, "conditions": _numbered(source.conditions)}


def _source(saved: Params) -> SourceDistribution:
    points, conditions = saved["source"]["points"], saved["source"]["conditions"]
    return SourceDistribution(points, _conditions(saved, conditions), shuffle=False)


def _numbered(conditions: PyTree) -> Params:
    return {str(number): rows for number, rows in enumerate(jax.tree.leaves(conditions))}


def _conditions(saved: Params, numbered: Params) -> PyTree:
    return jax.tree.map(lambda n: numbered[str(n)], ast.literal_eval(saved["conditions_structure"]))
