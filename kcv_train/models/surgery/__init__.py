"""Changes a built model: its head, its input size or its precision."""
