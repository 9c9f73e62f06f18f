"""Networks in Flax Linen."""

from mmjax.nets.mlp import MLP
from mmjax.nets.unet import UNet

# The networks that a flow or a corrector can be.
NETS: dict[str, type[MLP] | type[UNet]] = {"mlp": MLP, "unet": UNet}
