"""Every setting of a run, checked. Flags, recipes and Python calls all make a `Config`."""

from kcv_train.config.settings import DATA_FORMATS, FRAMING, SETTINGS, Config, changes, parse

__all__ = ["DATA_FORMATS", "FRAMING", "SETTINGS", "Config", "changes", "parse"]
