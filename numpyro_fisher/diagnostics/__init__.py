"""How wrong a posterior is, and where: bounds, a Stein test, and distances from a reference."""
