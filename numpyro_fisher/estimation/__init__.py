"""Point estimates by score matching, with their errors and checks."""
