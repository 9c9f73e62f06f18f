"""Versioned artefacts on disk."""
