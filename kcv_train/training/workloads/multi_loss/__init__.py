"""Training the user's model on named losses and datasets."""
