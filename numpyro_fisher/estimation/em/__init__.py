"""Gradient-EM: a model's hidden values, the fit and its checks, imputations and FIC."""
