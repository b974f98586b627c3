"""Generating by scores: kernels for NumPyro's MCMC, and a score network."""
