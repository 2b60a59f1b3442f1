"""Figures of an image with its outlines, and the colours and legends that the window shares."""
