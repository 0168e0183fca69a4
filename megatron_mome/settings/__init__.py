"""Typed run settings. Nothing here imports torch."""
