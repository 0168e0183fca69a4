"""Writes any model as a run with one checkpoint, at step 0."""

from pathlib import Path
from typing import cast

from torch import Tensor

from megatron_mome.bank.keeper import ENTRIES, STORED_GROUP
from megatron_mome.parallel.shard import Shard
from megatron_mome.parallel.world import World
from megatron_mome.settings.architecture import shape_settings
from megatron_mome.settings.build import build_settings
from mome_checkpoints.bank_store import imported_tensors
from mome_checkpoints.formats.hub_format import refuse_larger_tokenizer
from mome_checkpoints.formats.streamed import streamed_weights
from mome_checkpoints.new_folder import new_folder
from mome_checkpoints.source import ModelSource
from mome_checkpoints.store.manifest import TOKENIZER, Provenance
from mome_checkpoints.store.run_folder import RunFolder
from mome_checkpoints.store.shards import save_checkpoint


def import_model(source: ModelSource, out: Path) -> None:
    """Write the model to a new folder, a block of rows at a time."""
    config, tokenizer = source.config, source.tokenizer()
    refuse_larger_tokenizer(tokenizer, config, source.name)
    settings = build_settings(shape_settings(config) | {"train.document_mask": config.document_mask}).flat()
    provenance = Provenance(
        0, 0, config.to_stored(), "", tokenizer.fingerprint, source.conventions, source.facts_fingerprint
    )
    weights = {weight.name: Shard.whole(cast(Tensor, weight)) for weight in streamed_weights(source)}
    bank = {ENTRIES: weights.pop(ENTRIES), **imported_tensors(source)} if ENTRIES in weights else {}
    groups = {STORED_GROUP: bank, "weights": weights}
    with new_folder(out) as folder:
        (folder / TOKENIZER).write_bytes(tokenizer.json.encode())
        save_checkpoint(RunFolder(folder), provenance, groups, settings, folder / TOKENIZER, World())
        (folder / TOKENIZER).unlink()
