"""Estimation with hidden values: their independent units, the E-step, and accelerated EM."""
