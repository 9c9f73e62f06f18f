"""Samplers as schedulers for diffusers. `scheduler`, `timesteps` and `table` import no JAX."""
