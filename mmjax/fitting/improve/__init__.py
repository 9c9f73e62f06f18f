"""`improve`: from a frozen flow and its data to the best sampler within a cost."""
