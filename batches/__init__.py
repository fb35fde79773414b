"""A batch's way from its input file to its results."""
