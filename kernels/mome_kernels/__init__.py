"""Fused Triton kernels for memory tables. They take CUDA tensors, or CPU tensors under TRITON_INTERPRET=1."""

from mome_kernels.read import memory_read
from mome_kernels.rows import add_rows, gather_rows
from mome_kernels.update import table_update

__all__ = ["add_rows", "gather_rows", "memory_read", "table_update"]
