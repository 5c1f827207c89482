"""The model: G1, density, invariants, atomic MLP and the potential that joins them."""
