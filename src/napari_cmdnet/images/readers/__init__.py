"""Readers for each kind of image file. Vendors' quirks end here."""
