"""Jobs that apply a trained model to whole files: `test`, `predict` and `select`."""
