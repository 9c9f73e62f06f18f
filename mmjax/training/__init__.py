"""Long computations on all devices: the training loop, batching, and storing marginals."""
