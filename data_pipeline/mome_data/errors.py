"""The errors that this package raises for users to read."""


class DataError(Exception):
    """A problem with the input or a data set. The message names the cause and a way out."""


class UnavailableError(DataError):
    """A file could not be fetched. The same command may succeed later, so work that is done stays valid."""
