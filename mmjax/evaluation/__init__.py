"""Scoring samples against real examples, and the check between two samplers."""
