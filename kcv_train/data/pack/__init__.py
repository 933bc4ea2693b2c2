"""`kcv-train pack`: writes a dataset as TFRecord shards."""
