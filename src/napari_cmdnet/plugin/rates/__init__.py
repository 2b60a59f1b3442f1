"""The Rate field widget."""
