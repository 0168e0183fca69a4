"""One module for each `mome` command. They import torch only once they run."""
