"""The flags, folders and output of YOLOv5's classifier script."""
