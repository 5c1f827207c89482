"""The definition of the model, in plain PyTorch. `definition.py` lists its stages."""
