"""Finding the labels and weights among the fields of a structure."""
