"""Posteriors from posteriordb, whose data is read from $POSTERIORDB."""
