"""A model as a source of simulated data sets, and what can be learned of their structure."""
