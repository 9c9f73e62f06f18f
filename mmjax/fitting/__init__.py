"""Long work with progress and resume: training, marginals in bulk and tuning."""
