"""Torch modules only. Every network maps an image to object and contour logits and a rate field."""
