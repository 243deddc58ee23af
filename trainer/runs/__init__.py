"""What a run keeps on disk: its record, its checkpoints and a summary of its training data."""
