"""The Keras callbacks of every run."""
