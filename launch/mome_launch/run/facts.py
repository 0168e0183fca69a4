"""Opens the facts that a run's settings name. A file is built into the run's folder first. It needs no torch."""

import shutil
import sys
import tempfile
from pathlib import Path

from filelock import FileLock

from megatron_mome.bank.fact_set import FactSet
from megatron_mome.settings.bank import PYTHON_FACTS
from megatron_mome.settings.fields import SettingsError
from megatron_mome.settings.schema import Settings
from mome_checkpoints.store.run_folder import RunFolder
from mome_data.files import fingerprint
from mome_data.tokenizer import Tokenizer

_REFUSALS_SHOWN = 10


def facts_folder(settings: Settings) -> Path:
    """Return where a run's built facts are. A file's folder is named by its content, so a change gives a new one."""
    path = Path(settings.bank.path).expanduser()
    if settings.bank.path != PYTHON_FACTS and not path.is_file():
        return path
    content = path.read_bytes() if path.is_file() else b""
    return Path(settings.run.dir).expanduser() / f"facts-{fingerprint(content)[:8]}-{settings.bank.length}"


def build_if_needed(settings: Settings, tokenizer: str | Path | None) -> None:
    """Build the file in bank.path, with `tokenizer` if the run has one to follow."""
    folder, file = facts_folder(settings), Path(settings.bank.path).expanduser()
    if folder == file:
        return
    from megatron_mome.bank.building import BankInputs
    from megatron_mome.bank.python_facts import write_python_facts
    from mome_launch.run.bank_build import build_bank

    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")), tempfile.TemporaryDirectory() as scratch:
        if folder.exists():
            has_trained = bool(RunFolder(folder.parent).steps())
            if has_trained or not tokenizer or Tokenizer.find(folder).agrees_with(Tokenizer.find(tokenizer)):
                return
            shutil.rmtree(folder)  # left by an attempt with other settings
        if settings.bank.path == PYTHON_FACTS:
            file = Path(scratch, "python.csv")
            write_python_facts(file)
        refused = build_bank(BankInputs([file], tokenizer=tokenizer, length=settings.bank.length), folder).refused
    for each in refused[:_REFUSALS_SHOWN]:
        print(f"refused {each['source']}: {each['reason']}", file=sys.stderr)
    if refused:
        print(
            f"{len(refused):,} facts are left out. `mome bank build` lists all; bank.length fits longer ones.",
            file=sys.stderr,
        )


def open_facts(settings: Settings) -> FactSet | None:
    """Return the facts of bank.path as they were built, without any edit, or None if the run has none."""
    bank = settings.bank
    if not bank.path:
        return None
    facts = FactSet.load(facts_folder(settings))
    if facts.length != bank.length:
        raise SettingsError(f"bank.length={bank.length}, but {bank.path} was built with entries of {facts.length}.")
    if bank.mode in ("content", "slot") and len(facts.rows) > bank.frozen_entries and not bank.take_what_fits:
        raise SettingsError(
            f"{bank.path} has {len(facts.rows):,} facts, and bank.frozen={bank.frozen} of bank.entries={bank.entries} "
            f"holds {bank.frozen_entries:,}; raise either."
        )
    return facts.at_most(bank.frozen_entries) if bank.take_what_fits else facts
