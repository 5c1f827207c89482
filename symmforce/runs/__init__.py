"""What every command that writes shares: its outputs and their lock, and going on after a stop."""
