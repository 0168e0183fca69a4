"""Measures of a model: bits per byte, and how its memory is used."""
