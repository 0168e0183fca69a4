"""The error that this package raises for a user's mistake."""


class DataError(Exception):
    """A problem with the input or a data set. The message names the cause and a way out."""
