"""The `mome` command: wires settings, data, trainer and checkpoints into runs."""
