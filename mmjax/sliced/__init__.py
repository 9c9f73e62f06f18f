"""Sliced-Wasserstein flows: points move along directions by 1-D optimal transport."""
