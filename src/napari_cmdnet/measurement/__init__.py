"""From labels, corrections and regions to the tables of a cohort."""
