"""Benchmarks of the report that compares groups."""
