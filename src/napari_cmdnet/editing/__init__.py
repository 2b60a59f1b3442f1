"""Corrections as pure functions, the journal that keeps them, and what to review first."""
