"""`kcv-train check`: finds what is wrong with a dataset."""
