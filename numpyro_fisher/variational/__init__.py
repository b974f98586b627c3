"""Fisher-divergence variational inference, and the stages that check and correct it."""
