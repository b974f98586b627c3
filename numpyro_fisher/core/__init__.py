"""Numerical building blocks that know nothing of NumPyro."""
