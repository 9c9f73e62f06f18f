"""Distances between sets of samples, computed batch by batch in float64."""
