"""Builds the user's files of facts into a new folder, which appears whole or not at all. It needs no torch."""

from pathlib import Path

from megatron_mome.bank.building import BankInputs, BankReport, read_inputs, write_fact_set
from mome_checkpoints.new_folder import new_folder


def build_bank(inputs: BankInputs, out: Path) -> BankReport:
    """Read all files first, so that a fault in one leaves no folder behind."""
    read = read_inputs(inputs)
    with new_folder(out) as folder:
        return write_fact_set(read, inputs, folder)
