"""Where encoded images are kept: a file each, or records in shards."""
