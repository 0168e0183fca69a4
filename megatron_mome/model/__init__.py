"""The model in plain PyTorch, for one device. These files import only torch and each other."""
