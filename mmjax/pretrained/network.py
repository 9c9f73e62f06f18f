"""A flow as plain data, which a workdir can store whichever format it was read from."""

from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Float

from mmjax.fields import Field
from mmjax.flows.adapters import DiffusionFlow
from mmjax.nets import NETS, build_network
from mmjax.nets.mlp import MLP
from mmjax.nets.precision import apply_in_bfloat16, has_bfloat16
from mmjax.nets.unet import UNet
from mmjax.storage.tensors import Tensors, digest, read_tensors, write_tensors


@dataclass(frozen=True)
class NetworkFlow:
    """A network with its weights.

    Attributes:
        kind: The flow's name in results, such as "OT-CFM".
        shape: One example's shape, with None for a side that the checkpoint doesn't fix.
        prediction: What a diffusion model predicts. Empty for a velocity.
        alpha_bars: For a diffusion model, the signal's fraction of the variance at each timestep.
    """

    kind: str
    net: MLP | UNet
    weights: Tensors
    shape: tuple[int | None, ...]
    prediction: str = ""
    alpha_bars: Float[np.ndarray, " timesteps"] | None = None

    def velocity(self, mixed_precision: bool = False) -> Field:
        mixed = mixed_precision and isinstance(self.net, UNet) and has_bfloat16()
        apply = partial(apply_in_bfloat16, self.net) if mixed else self.net.apply
        network = Partial(apply, jax.device_put(self.weights))
        if self.alpha_bars is None:
            return network
        return DiffusionFlow(network, self.alpha_bars, self.prediction)

    def identity(self) -> dict[str, Any]:
        """Returns what the velocity depends on."""
        weights = digest(self._arrays())
        return {"net": self._net(), "prediction": self.prediction, "weights": weights}

    def save(self, path: Path) -> None:
        record = {"kind": self.kind, "shape": self.shape, "prediction": self.prediction}
        write_tensors(path, self._arrays(), record | {"net": self._net()})

    @classmethod
    def load(cls, path: Path) -> "NetworkFlow":
        arrays, record = read_tensors(path)
        classes = record["net"].pop("classes", 0)
        net = build_network(record["net"], classes)
        shape, alpha_bars = tuple(record["shape"]), arrays.get("schedule")
        return cls(record["kind"], net, arrays["weights"], shape, record["prediction"], alpha_bars)

    def _net(self) -> dict[str, Any]:
        names = [f.name for f in fields(self.net) if f.name not in ("parent", "name", "remat")]
        # Stored workdirs identify an unconditional network by a description without these.
        names = [n for n in names if n not in ("classes", "conditions") or getattr(self.net, n)]
        (kind,) = (kind for kind, net in NETS.items() if isinstance(self.net, net))
        return {"kind": kind} | {name: getattr(self.net, name) for name in names}

    def _arrays(self) -> Tensors:
        schedule = {} if self.alpha_bars is None else {"schedule": self.alpha_bars}
        return {"weights": self.weights} | schedule
