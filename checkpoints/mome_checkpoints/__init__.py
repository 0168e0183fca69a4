"""The atomic checkpoint store, and conversion to and from other formats."""
