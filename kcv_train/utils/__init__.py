"""Plumbing that knows nothing of training: files, logging and text."""
