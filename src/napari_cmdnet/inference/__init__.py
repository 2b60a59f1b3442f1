"""Tiles to probabilities to objects, streamed into a result."""
