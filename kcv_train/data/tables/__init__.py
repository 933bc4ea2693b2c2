"""Label files: CSV, TSV and JSON Lines."""
