"""W of each observation: its scale, its terms, and what a posterior says of it."""
