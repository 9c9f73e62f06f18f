"""Pretrained checkpoints, loaded as velocity fields and as feature extractors."""
