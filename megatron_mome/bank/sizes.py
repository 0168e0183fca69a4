"""The memory that a bank takes on each rank. It needs no torch."""

from megatron_mome.bank.entries import row_width
from megatron_mome.model.config import ModelConfig

_ID_BYTES, _FILING_BYTES = 4, 8
# For each entry: the index's keys, hashes, lengths, sorted list and filter, and the entry's origin in the data.
_INDEX_BYTES = 128 + 24 + 3 + 8 + 32 + 8


def entries_bytes(config: ModelConfig) -> int:
    """Return the bytes of the entries alone."""
    return config.bank_entries * row_width(config.bank_length) * _ID_BYTES


def bank_bytes(config: ModelConfig) -> int:
    """Return the bytes of the entries, with all that training keeps to search them."""
    # The index of spans has a number for nearly each token, and a write makes a second copy of it.
    span_index = 2 * config.bank_length * _FILING_BYTES if config.bank_copy_spans else 0
    return entries_bytes(config) + config.bank_entries * (_INDEX_BYTES + span_index)
