"""Given examples, pulled back through the flow of a finished run."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from mmjax.data.dataset import Subset
from mmjax.errors import UserError, look_up
from mmjax.experiment.saved import open_run, read_examples
from mmjax.fields import Batch, Field
from mmjax.flows.likelihood import TRACES, log_likelihood
from mmjax.flows.marginals import invert
from mmjax.randomness import sample_keys
from mmjax.sampling.sampler import Sampler, sample
from mmjax.storage.files import atomic_write
from mmjax.storage.paths import as_path
from mmjax.training.batching import equal_batch_size, map_batches
from mmjax.training.progress import progress_bar


def invert_data(
    workdir: str | Path,
    data: str | Path,
    out: str | Path,
    *,
    split: str | None = None,
    solver: str = "dopri5",
    steps: int = 20,
    trace: str | None = None,
    batch_size: int | None = None,
    overwrite: bool = False,
    flow: Field | str | None = None,
) -> dict[str, Any]:
    """Pulls examples back through a finished run's flow. This is the command `mmjax invert`.

    Args:
        workdir: The run.
        data: A data source.
        out: A .npz file. It gets each example's noise as `latents`, and the `reconstructions`
            that the flow makes from it, in the data's units.
        split: "train", "validation" or "test". The default is all of the data.
        solver: A solver's name.
        steps: The steps of a fixed-step solver.
        trace: "exact" or "hutchinson" adds `nats`, each example's log-density in the data's
            units. Images are dequantised first.
        batch_size: The most examples that are solved at once. The default is the run's.
        overwrite: Replace an existing file.
        flow: Your own flow again, as in `generate`.

    Returns:
        The `count`, the `round_trip_rms` error, and with `trace` the mean `nats`.

    Example:
        >>> mmjax.invert_data("runs/digits", "digits", "noise.npz")  # doctest: +SKIP
    """
    out = as_path(out)
    if out.suffix.lower() != ".npz" or (out.exists() and not overwrite):
        raise UserError(f"Cannot write {out}. Give a new .npz file, or pass --overwrite.")
    if batch_size is not None and batch_size < 1:
        raise UserError("The batch size must be 1 or more.")
    run = open_run(as_path(workdir), flow=flow, first_row=True)
    if not isinstance(run.model, Sampler):
        raise UserError("A sliced flow has no velocity, and can't be inverted.")
    if trace is not None:
        look_up(dict.fromkeys(TRACES), trace, "trace")
        if run.units.table:
            raise UserError(
                "A flow of transformed columns has no density in the table's units. "
                "Run with data.transform_columns=false for one that has."
            )
        if run.config.flow.source or run.model.flow.has_latents or not np.all(run.units.scale):
            raise UserError(
                "A flow has no density if it starts from data or works on latents, "
                "or if a column is constant."
            )
    dataset, velocity = read_examples(data, run, split), run.model.velocity
    # A round trip ends on the data's own coordinates, and not on a sampler's.
    units = replace(run.units, calibration=None)
    cond = units.conditions(dataset.examples)
    cond = run.classes.indices(Subset.whole(dataset)) if run.classes else cond
    x = units.encode(dataset.examples)
    if trace and units.images:
        x += np.random.RandomState(0).uniform(-0.5, 0.5, x.shape) / units.scale

    def solve(x: Batch, cond: jax.Array | None, indices: jax.Array) -> dict[str, jax.Array]:
        options: dict[str, Any] = {"solver": solver, "steps": steps, "cond": cond}
        found = {}
        if trace:
            keys = sample_keys(jax.random.key(0), indices)
            found["nats"], x0 = log_likelihood(velocity, x, **options, trace=trace, key=keys)
        else:
            x0 = invert(velocity, x, **options)
        return found | {"latents": x0, "reconstructions": sample(velocity, x0, **options)}

    size, parts = equal_batch_size(len(x), batch_size or run.config.batch_size), []
    with progress_bar("inverting", "examples", len(x)) as bar:
        for part in map_batches(solve, x, cond, np.arange(len(x)), batch_size=size):
            parts.append(part)
            bar.update(len(part["latents"]))
    arrays = jax.tree.map(lambda *batches: np.concatenate(batches), *parts)
    missed = np.sqrt(np.mean((arrays["reconstructions"] - x) ** 2))
    means = {"count": len(x), "round_trip_rms": float(missed)}
    arrays["reconstructions"] = units.decode(arrays["reconstructions"])
    if units.table:
        given = list(units.table.given)
        arrays["reconstructions"][:, given] = dataset.examples[:, given]
    if trace:
        arrays["nats"] -= np.log(np.broadcast_to(units.scale, units.shape)).sum()
        if units.log1p:
            arrays["nats"] -= np.log1p(dataset.examples).reshape(len(x), -1).sum(axis=1)
        means["nats"] = float(arrays["nats"].mean())
        if units.images:
            means["bits_per_dim"] = -means["nats"] / (x[0].size * np.log(2))
    with atomic_write(out, overwrite=overwrite) as file:
        np.savez(file, **arrays)
    return means
