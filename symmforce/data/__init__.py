"""From files to labelled frames, and from frames to the batches that a model takes."""
