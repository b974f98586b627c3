"""The F-information criterion, and the comparison of models by it."""
