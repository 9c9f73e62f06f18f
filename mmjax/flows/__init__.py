"""Flow matching: couplings, the loss, solvers and marginals."""
