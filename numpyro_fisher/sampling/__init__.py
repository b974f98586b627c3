"""Samplers on the compiled density, with their convergence checks."""
