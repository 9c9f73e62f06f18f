"""Configs: their defaults, how they are found and overridden, and their checks. No JAX here."""
