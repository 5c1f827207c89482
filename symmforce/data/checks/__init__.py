"""Looking over a data set for signs that it is not what its owner meant."""
