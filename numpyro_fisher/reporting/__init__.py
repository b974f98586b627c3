"""Plots, and the page that a modeller hands on."""
