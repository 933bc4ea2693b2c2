"""The training step, its optimizers, and a trainer for each backend."""
