"""Scores of labels against a reference."""
