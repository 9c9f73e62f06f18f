"""The corrected sampler, its schedules and its cost."""
