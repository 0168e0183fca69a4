class CheckpointError(Exception):
    """A run folder or checkpoint cannot be used. The message names the file and a way out."""
