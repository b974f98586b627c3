"""A Gaussian for each mode of a posterior, found by matching scores."""
