"""Other people's checkpoints, as velocity fields and feature extractors."""
