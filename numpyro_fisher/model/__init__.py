"""Running NumPyro models: a model and its data in, functions on arrays out."""
