"""Finds and loads pretrained weights."""
