"""Numbers from labels: scores against a reference, and measurements."""
