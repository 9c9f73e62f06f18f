"""Flow matching: probability paths, couplings, the loss, marginals and likelihoods."""
