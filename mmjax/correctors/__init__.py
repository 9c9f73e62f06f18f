"""Correctors: each is a loss and a displacement."""
