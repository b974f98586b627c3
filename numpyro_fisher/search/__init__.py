"""The global search that the posterior fit and the estimators share. It uses arrays only."""
