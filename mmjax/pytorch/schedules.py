"""A diffusers scheduler's noise schedule and prediction, as an adapter to a velocity."""

import json
from functools import partial
from typing import Any

import diffusers
import numpy as np
from jaxtyping import Float

from mmjax.errors import UserError
from mmjax.flows.adapters import PREDICTIONS, DiffusionFlow, EDMFlow, RectifiedFlow
from mmjax.flows.flow import Pipeline

# Their models are distilled to jump to the data, and follow no ODE.
_DISTILLED = ("LCMScheduler", "TCDScheduler", "FlowMatchLCMScheduler")
_EDM_SIGNS = {"epsilon": 1, "v_prediction": -1}
_UNSUPPORTED = {"invert_sigmas": True, "timestep_type": "continuous"}


def read_scheduler(scheduler: Any, shape: tuple[int, ...], patch: int, packs: bool) -> Pipeline:
    """`shape` is a latent's. Its network has a token for each square of side `patch`."""
    scheduler = _stock(scheduler)
    name, config = type(scheduler).__name__, scheduler.config
    prediction = config.get("prediction_type", "epsilon")
    for option, value in _UNSUPPORTED.items():
        if config.get(option) == value:
            raise UserError(f"{name} with {option}={value!r} is not supported.")
    if name in _DISTILLED:
        raise UserError(f"{name} is not supported: its models are distilled, and follow no ODE.")
    adapt: Any
    if name.startswith("FlowMatch") or prediction == "flow_prediction":
        adapt, ends = partial(RectifiedFlow, timesteps=config.num_train_timesteps), None
        times = partial(_flow_times, tokens=shape[1] * shape[2] // patch**2, packs=packs)
    elif name.startswith("EDM") and prediction in _EDM_SIGNS:
        ends = 1 / (1 + config.sigma_max), 1 / (1 + config.sigma_min)
        sign, times = _EDM_SIGNS[prediction], partial(_edm_times)
        adapt = partial(EDMFlow, time_range=ends, sigma_data=config.sigma_data, sign=sign)
    elif hasattr(scheduler, "alphas_cumprod") and prediction in PREDICTIONS:
        alpha_bars = scheduler.alphas_cumprod.cpu().double().numpy()
        adapt = partial(DiffusionFlow, alpha_bars=alpha_bars, prediction=prediction)
        known = np.sqrt(alpha_bars) / (np.sqrt(alpha_bars) + np.sqrt(1 - alpha_bars))
        ends, times = (float(known[-1]), float(known[0])), partial(_beta_times, known=known)
    else:
        raise UserError(
            f"{name} with prediction_type={prediction!r} is not supported. A scheduler must have a "
            f"beta, EDM or flow-matching schedule, and predict {', '.join(PREDICTIONS)} or a flow."
        )

    def grid(steps: int) -> Float[np.ndarray, " times"]:
        # A new scheduler, since set_timesteps changes it. Some ask about one time twice.
        return np.unique(np.append(times(type(scheduler).from_config(config), steps), 1))

    settings = json.loads(scheduler.to_json_string())
    settings = {key: value for key, value in settings.items() if not key.startswith("_")}
    return Pipeline(name, settings, adapt, grid, ends, patch if packs else 0)


def _stock(scheduler: Any) -> Any:
    """Returns the scheduler that an exported one replaced, or else `scheduler`."""
    if type(scheduler).__name__ != "DiffusersScheduler":
        return scheduler
    stock: Any = getattr(diffusers, scheduler.config.get("_stock_scheduler") or "", None)
    if diffusers.SchedulerMixin not in getattr(stock, "__mro__", ()):
        raise UserError("This pipeline has an exported scheduler. Give it its own scheduler back.")
    return stock.from_config(scheduler.config)


def _beta_times(scheduler: Any, steps: int, known: np.ndarray) -> Float[np.ndarray, " steps"]:
    scheduler.set_timesteps(steps)
    return np.interp(scheduler.timesteps.double().numpy(), np.arange(len(known)), known)


def _edm_times(scheduler: Any, steps: int) -> Float[np.ndarray, " steps"]:
    scheduler.set_timesteps(steps)
    return 1 / (1 + scheduler.sigmas[:-1].double().numpy())


def _flow_times(
    scheduler: Any, steps: int, tokens: int, packs: bool
) -> Float[np.ndarray, " steps"]:
    config = scheduler.config
    arguments: dict[str, Any] = {}
    if config.get("use_dynamic_shifting"):
        # The shift's logarithm is linear in the number of tokens.
        lengths = config.get("base_image_seq_len", 256), config.get("max_image_seq_len", 4096)
        shifts = config.get("base_shift", 0.5), config.get("max_shift", 1.15)
        arguments["mu"] = float(np.polyval(np.polyfit(lengths, shifts, 1), tokens))
    if packs and not config.get("use_flow_sigmas"):
        # Flux, the pipeline that packs, spaces its sigmas itself before the shift.
        arguments["sigmas"] = np.linspace(1, 1 / steps, steps)
    scheduler.set_timesteps(steps, **arguments)
    return 1 - scheduler.sigmas[:-1].double().numpy()
