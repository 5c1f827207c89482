"""The differentiable density, and the choice of its back end."""
