"""The atomic checkpoint store."""
