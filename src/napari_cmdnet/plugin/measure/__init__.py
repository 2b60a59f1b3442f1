"""The Measure and export widget."""
