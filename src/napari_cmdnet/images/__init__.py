"""Any array, pyramid or slide as "read this region at this pixel size"."""
