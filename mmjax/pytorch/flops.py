"""The FLOPs of a call in PyTorch, by the rules that `count_flops` has for JAX."""

import math
from collections.abc import Callable
from typing import Any

import jax
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

_FORMULAS = FlopCounterMode(display=False).flop_registry
_LAYOUT = {"_to_copy", "_unsafe_view", "clone", "copy_"}


def counting_flops(call: Callable[[], Any]) -> tuple[Any, int]:
    """Returns the result of `call()`, and its FLOPs."""
    fused = torch.backends.mha.get_fastpath_enabled()
    # A fused transformer layer, like a compiled module, would hide its products.
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.compiler.set_stance("force_eager"), _Counter() as counter:
            return call(), counter.flops
    finally:
        torch.backends.mha.set_fastpath_enabled(fused)


class _Counter(TorchDispatchMode):
    """PyTorch's own counter has formulas for products, but counts all else as 0."""

    flops = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.overloadpacket not in _FORMULAS and op is not torch.ops.prim.device.default:
            with self:
                parts = op.decompose(*args, **kwargs)
            if parts is not NotImplemented:
                return parts
        out = op(*args, **kwargs)
        self.flops += _flops(op, args, kwargs, out)
        return out


def _flops(op: Any, args: Any, kwargs: Any, out: Any) -> int:
    name = op.overloadpacket.__name__
    if formula := _FORMULAS.get(op.overloadpacket):
        return formula(*args, **kwargs, out_val=out)
    if name.startswith("_scaled_dot_product"):
        # Such as the CPU's attention kernel, for which PyTorch has no formula.
        query, key, value = args[:3]
        return 2 * math.prod(query.shape[:-1]) * key.shape[-2] * (key.shape[-1] + value.shape[-1])
    if name == "mkldnn_rnn_layer":
        return 2 * math.prod(args[0].shape[:-1]) * (args[1].numel() + args[2].numel())
    if op.is_view or name in _LAYOUT:
        return 0
    return sum(part.numel() for part in jax.tree.leaves(out) if isinstance(part, torch.Tensor))
