"""Measures of a model: bits per byte, CORE, and how its memory is used."""
