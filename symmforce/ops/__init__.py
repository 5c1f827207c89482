"""An import path that released programs use."""
