"""Parts that several widgets show."""
