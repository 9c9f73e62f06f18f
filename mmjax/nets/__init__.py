"""Time-dependent networks in Flax Linen."""
