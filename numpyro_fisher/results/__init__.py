"""What a fit returns, and how it reaches ArviZ, NumPyro and the disk."""
