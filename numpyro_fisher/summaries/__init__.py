"""Maximally informative statistics, learned from a model's simulations."""
