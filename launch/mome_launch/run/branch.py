"""What a branch inherits beside its trunk's tensors: the timeline, and a place in each data set. It needs no torch."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from megatron_mome.optim.timeline import Inherited, Timeline
from megatron_mome.settings.schema import Settings
from mome_checkpoints.store.manifest import Checkpoint
from mome_checkpoints.store.run_folder import RunFolder
from mome_checkpoints.store.trunk import Trunk, open_trunk
from mome_data.files import fingerprint
from mome_data.interleave import exact_shares
from mome_data.mixture import Corpus, Places, sources_of, weights_of
from mome_launch.run.changes import experiment


@dataclass(frozen=True)
class Branch:
    """Every checkpoint of a branch records this."""

    origin: str  # the trunk's checkpoint
    step: int
    lineage: str  # the same for trunks that differ only in their seed
    timeline: Inherited
    places: Places

    @classmethod
    def begin(cls, trunk: Trunk, settings: Settings, corpus: Corpus) -> "Branch":
        provenance = trunk.checkpoint.provenance
        earlier = cls.recorded_in(trunk.checkpoint)
        places = earlier.places if earlier else Places()
        weights = weights_in(trunk.checkpoint)
        # With the same shares, the trunk's own interleaving goes on.
        if exact_shares(weights) != exact_shares(weights_of(corpus)):
            places = places.at(text_samples(settings, provenance.step), weights)
        learned = experiment(trunk.checkpoint.settings(), provenance.config)
        ancestry = [learned, provenance.data_fingerprint, provenance.step, earlier and earlier.lineage]
        return cls(
            origin=trunk.origin,
            step=provenance.step,
            lineage=fingerprint(json.dumps(ancestry, sort_keys=True).encode()),
            timeline=timeline_of(trunk.checkpoint).handed_on(provenance.step),
            places=places,
        )

    @classmethod
    def recorded_in(cls, checkpoint: Checkpoint) -> "Branch | None":
        stored = checkpoint.provenance.branch
        if not stored:
            return None
        timeline, places = Inherited(**stored["timeline"]), Places(**stored["places"])
        return cls(stored["origin"], stored["step"], stored["lineage"], timeline, places)

    def to_stored(self) -> dict[str, Any]:
        return asdict(self) | {"timeline": self.timeline._asdict()}


def branch_of(settings: Settings, corpus: Corpus) -> Branch | None:
    """Return the branch that a run is, or would become if it started now."""
    run = RunFolder(Path(settings.run.dir).expanduser())
    if checkpoint := run.latest():
        return Branch.recorded_in(checkpoint)
    branch_from = settings.run.branch_from
    return Branch.begin(open_trunk(run, branch_from), settings, corpus) if branch_from else None


def weights_in(checkpoint: Checkpoint) -> dict[str, float]:
    """Return the weights of the run that saved a checkpoint. Before version 5, a run had one data set."""
    return checkpoint.provenance.data_weights or {checkpoint.provenance.data_fingerprint: 1}


def timeline_of(checkpoint: Checkpoint) -> Timeline:
    """Return the timeline of the run that saved a checkpoint."""
    branch = Branch.recorded_in(checkpoint)
    return Timeline(checkpoint.settings(), branch.timeline if branch else None)


def start_of_fall(checkpoint: Checkpoint, folder: Path) -> Path | None:
    """Return an earlier checkpoint at which the rates started to fall, if the run that saved to `folder` has it."""
    run, step = RunFolder(folder.parents[1]), timeline_of(checkpoint).start_of_fall
    branch = Branch.recorded_in(checkpoint)
    earlier = run.trunk if branch and branch.step == step else run.complete(step)
    return earlier if step < checkpoint.provenance.step and earlier.is_dir() else None


def text_samples(settings: Settings, steps: int) -> int:
    """Return how many sequences of some first steps are text, and not questions on facts."""
    samples = steps * settings.train.batch_rows
    return samples - int(samples * settings.bank.questions) if settings.bank.path else samples


def use_of_sources(settings: Settings, steps: int, corpus: Corpus, branch: Branch | None) -> list[dict[str, Any]]:
    """Return what a run of `steps` steps reads of each source. A branch's figures include its trunk's reading."""
    weights = weights_of(corpus)
    shares = exact_shares(weights)
    taken = (branch.places if branch else Places()).at(text_samples(settings, steps), weights).taken
    return [
        {
            "name": name,
            "share": float(shares.get(dataset.fingerprint, 0)),
            "tokens": taken.get(dataset.fingerprint, 0) * corpus.seq_len,
            "epochs": taken.get(dataset.fingerprint, 0) / len(dataset.train),
        }
        for name, dataset, _ in sources_of(corpus)
    ]
