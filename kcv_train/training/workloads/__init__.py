"""What the runner can train: a classifier, or any model on named losses."""
