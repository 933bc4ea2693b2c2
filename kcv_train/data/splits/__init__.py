"""From the splits as they are stored to those of a run, on one class list."""
