class DivergedError(Exception):
    """The model no longer gives finite numbers."""
