"""Augmentation: random choices, kept apart from the code that applies them.

`draws`, `boxes` and `policies` make every choice. `host` and `pillow_ops` apply them in the input
pipeline, in the order of `sequence`; `device` applies them on any Keras backend.
"""
