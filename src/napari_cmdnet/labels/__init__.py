"""A plane of labels with its maps and its provenance, in memory or as OME-Zarr."""
