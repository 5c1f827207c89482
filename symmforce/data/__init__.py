"""From files to batches: structures, labels, neighbour lists."""
