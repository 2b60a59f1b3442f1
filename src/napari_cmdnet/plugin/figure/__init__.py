"""The Figure widget."""
