"""Where results are kept: in memory, in OME-Zarr, and in the files that other tools read."""
