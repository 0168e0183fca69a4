class DivergedError(Exception):
    """Too many steps in a row had a non-finite gradient."""
