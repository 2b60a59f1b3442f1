"""A study: a project with its list of images, their results, and how far their review has got."""
