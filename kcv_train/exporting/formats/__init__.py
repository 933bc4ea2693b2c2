"""One converter per export format."""
