"""An exported sampler as a diffusers scheduler. It applies the table, and imports no JAX."""

import math
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from mmjax.errors import UserError
from mmjax.export.table import Run, Table
from mmjax.extras import missing_packages, require_extra

if TYPE_CHECKING or not missing_packages("diffusers"):
    import torch
    from diffusers import ConfigMixin, SchedulerMixin
    from diffusers.schedulers.scheduling_utils import KarrasDiffusionSchedulers, SchedulerOutput

    from mmjax.export.timesteps import Timesteps

    _STOCK = [kind.name for kind in KarrasDiffusionSchedulers]
else:
    _STOCK = []

    # So that the name exists in the base install, and says what it needs when it is used.
    class ConfigMixin:
        pass

    class SchedulerMixin:
        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            require_extra("diffusers", "DiffusersScheduler")

        from_pretrained = from_config = classmethod(__new__)


class DiffusersScheduler(SchedulerMixin, ConfigMixin):
    """The scheduler that makes a pipeline give the samples of an exported sampler.

    Load it with `from_pretrained`. It takes only the number of steps that it was fitted for. It
    takes any size of image, unless it matches moments, which belong to one size.

    Args:
        table: The sampler's coefficients, as `Sampler.export` writes them.

    Example:
        >>> pipe.scheduler = mmjax.DiffusersScheduler.from_pretrained("fast/")  # doctest: +SKIP
        >>> images = pipe(num_inference_steps=4).images  # doctest: +SKIP
    """

    order = 1
    init_noise_sigma = 1.0
    # Their settings stay in the config, so that each one's from_config can take it.
    _compatibles: ClassVar[list[str]] = [
        *_STOCK,
        "EDMDPMSolverMultistepScheduler",
        "FlowMatchEulerDiscreteScheduler",
    ]

    _run: Run | None
    # The noise that scale_model_input was given, and what it made of that.
    _scaled: "tuple[torch.Tensor, torch.Tensor] | None"
    _returned: Any
    _repeats_first: bool

    def __init__(self, table: dict[str, Any]) -> None:
        self._table = Table.from_record(table)
        self.register_to_config(_table=table)
        self.set_timesteps()

    @classmethod
    def from_config(
        cls, config: Any = None, return_unused_kwargs: bool = False, **kwargs: Any
    ) -> Any:
        """Returns the scheduler of an exported config, or of another one's `config`."""
        # Under a public name, a stock scheduler's from_config would print the table in a warning.
        kwargs["table"] = (config or {}).get("_table")
        return super().from_config(config, return_unused_kwargs, **kwargs)

    def __repr__(self) -> str:
        return f"DiffusersScheduler({len(self._table.calls)} timesteps)"

    @property
    def timesteps(self) -> "torch.Tensor":
        """[calls], the network's timesteps, which need not be whole numbers or fall."""
        return Timesteps.of(self._timesteps, lambda: self._repeats_first)

    def set_timesteps(
        self,
        num_inference_steps: int | None = None,
        device: Any = None,
        sigmas: Sequence[float] | None = None,
        mu: float | None = None,
    ) -> None:
        """Starts a new batch.

        Args:
            num_inference_steps: The budget that the sampler was fitted for, or its own steps.
            device: Where to put `timesteps`.
            sigmas: Only the uniform ones that Flux's pipeline passes by default, for their number.
            mu: Ignored, since the sampler's own times take the place of a shift.
        """
        steps, accepted = num_inference_steps, self._table.steps
        if sigmas is not None:
            steps = len(sigmas)
            if not steps or not np.allclose(sigmas, np.linspace(1, 1 / steps, steps)):
                raise UserError("This scheduler has its own fitted times, so it takes no sigmas=.")
        if steps is not None and steps not in accepted:
            raise UserError(
                f"This scheduler's times and weights were fitted for num_inference_steps="
                f"{' or '.join(map(str, accepted))}, not {steps}. Pass that, or fit and export "
                "another sampler."
            )
        timesteps = [call.timestep for call in self._table.calls]
        self._timesteps = torch.tensor(timesteps, dtype=torch.float32, device=device)
        self.num_inference_steps = len(timesteps)
        self._reset()

    def set_begin_index(self, begin_index: int = 0) -> None:
        """Refuses to start part of the way, as image-to-image pipelines ask."""
        if begin_index:
            raise UserError(
                "This scheduler was fitted to start from noise, and can't skip its first steps. "
                "For image-to-image, use a stock scheduler."
            )

    def scale_model_input(self, sample: "torch.Tensor", timestep: Any = None) -> "torch.Tensor":
        """Returns the network's input, [batch, *shape]. Only the first differs from `sample`."""
        if self._run is not None or self._table.starts_from_noise:
            return sample
        self._scaled = sample, self._start(sample).value.to(sample.dtype)
        return self._scaled[1]

    def step(
        self,
        model_output: "torch.Tensor",
        timestep: Any,
        sample: "torch.Tensor",
        return_dict: bool = True,
        **unused: Any,
    ) -> "SchedulerOutput | tuple[torch.Tensor]":
        """Takes the network's output at the next of `timesteps`.

        Args:
            model_output: [batch, *shape]. Further channels, for a learned variance, are ignored.
            timestep: The entry of `timesteps` that the network was given.
            sample: [batch, *shape], the noise or the last `prev_sample`. Changes to it are kept.
            return_dict: Whether to return a `SchedulerOutput`, or else a tuple.
            **unused: Such as `generator` and `eta`. No step adds noise.

        Returns:
            `prev_sample`, in sample's dtype: the network's next input, and at last the sample.
        """
        run, change = self._run, None
        if run is None or self._repeats_first:
            self._check_first(timestep)
        if run is None:
            # DiT's pipeline passes the scaled input on, and the others pass the noise.
            scaled = self._scaled is not None and sample is self._scaled[1]
            run = self._start(self._scaled[0] if self._scaled and scaled else sample)
            self._repeats_first = not (self._scaled or self._table.starts_from_noise)
        else:
            change, self._repeats_first = _wide(sample) - _wide(self._returned), False
        if self._repeats_first:
            warnings.warn(
                "This sampler moves the noise before the network's first call, and this pipeline "
                "doesn't call scale_model_input. The samples are right, but take one more call.",
                stacklevel=2,
            )
        else:
            run.step(_wide(model_output[:, : sample.shape[1]]), change)
        # The run goes on from its own float32, and from a copy, which the caller can't change.
        self._run, self._returned = run, run.value.to(sample.dtype)
        result = self._returned.clone()
        if run.finished:
            self._reset()
        return SchedulerOutput(prev_sample=result) if return_dict else (result,)

    def _reset(self) -> None:
        self._run = self._scaled = self._returned = None
        self._repeats_first = False

    def _start(self, noise: "torch.Tensor") -> Run:
        table, noise = self._table, _wide(noise).clone()
        shape = table.shape
        if table.patch:
            shape = (math.prod(shape[1:]) // table.patch**2, shape[0] * table.patch**2)
        if len(table.calls) < len(table.operations) and noise.shape[1:] != shape:
            raise UserError(
                f"This scheduler matches moments of latents of shape {shape}, not "
                f"{tuple(noise.shape[1:])}. Use the size that it was fitted for, or fit another "
                "with from_diffusers(pipe, height=..., width=...)."
            )
        return Run(table, noise, noise.new_tensor)

    def _check_first(self, timestep: Any) -> None:
        # Only here, since reading a timestep waits for the GPU.
        given, first = float(torch.as_tensor(timestep).flatten()[0]), self._table.calls[0].timestep
        if math.isclose(given, first, rel_tol=1e-2, abs_tol=1e-6):
            return
        remedy = "Loop over all of scheduler.timesteps"
        if self._repeats_first:
            remedy = "Call scale_model_input, or write the loop as `for t in scheduler.timesteps`"
        raise UserError(
            f"This scheduler needs the timestep {first:g} now, not {given:g}. {remedy}."
        )


def _wide(x: "torch.Tensor") -> "torch.Tensor":
    """Returns x in float32 or wider, since weights that nearly cancel need the digits."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
