"""From the tables of a study to its report: groups compared, plots and methods."""
