"""Steps beside the main training: the linear probe, the dry run and two searches."""
