"""Long work on all devices: the training loop, batching, and marginals in bulk."""
