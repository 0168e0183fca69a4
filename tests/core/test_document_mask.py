"""With train.document_mask, packed documents train and score as they would one by one."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from layout_cases import MODELS
from megatron_mome.analysis.probe import Probe
from megatron_mome.model import attend
from megatron_mome.model.boundaries import Boundaries
from megatron_mome.settings.fields import SettingsError
from megatron_mome.training.batches import AnnotatedSequences
from mome_checkpoints.formats.export import export_model
from mome_checkpoints.formats.importing import import_model
from mome_checkpoints.open_model import open_model
from mome_data.tokenizer import Tokenizer
from mome_launch.inference.scoring import TextChoice, score_model
from mome_launch.run.check import relative_error
from runs import CPU, LargestTensor, metrics, open_session, slow_cases, train
from variants import EXAMPLE_PLUGIN, random_model

MASK = {"train__document_mask": True}
KINDS = {name: changes for name, changes in MODELS.items() if name not in ("frozen", "grouped", "rare", "rowwise")}
KINDS = {name: changes for name, changes in KINDS.items() if "train__document_mask" not in changes}
KINDS["windows"] = {"model__windows": "SSL", "model__kv_heads": 1}
# Its balance loss is defined on whole sequences.
KINDS["plugin"] = EXAMPLE_PLUGIN | {"memory__balance": 0.0}
KINDS["prompt"] = KINDS["content"] | {"bank__mode": "prompt", "bank__length": 16}
QUICK_KINDS = ["engram", "content"]


@pytest.fixture
def as_if_long(monkeypatch):
    """Make short sequences take the paths of long ones."""
    monkeypatch.setattr(attend, "_QUERY_BLOCK", 8)
    monkeypatch.setattr(attend, "_WHOLE_MASK_PAIRS", 0)


def with_random_weights(session):
    """Initial weights leave attention and the convolution without effect."""
    generator = torch.manual_seed(0)
    for name, shard in session.trainer.weights().items():
        if shard.tensor.is_floating_point():
            scale = 0.5 if name.endswith(("table", "embedding")) else shard.shape[-1] ** -0.5
            shard.tensor.detach().add_(scale * torch.randn(shard.tensor.shape, generator=generator))
    session.trainer.engine.publish()
    return session.trainer


def one_by_one(sequences, start_id):
    """Give each document a sequence of its own, with its targets and annotations."""
    if not isinstance(sequences, AnnotatedSequences):
        sequences = AnnotatedSequences(sequences[:, :-1].clip(0), sequences[:, 1:], {})
    length = sequences.inputs.shape[1]
    documents = []
    for index, inputs in enumerate(sequences.inputs):
        edges = sorted({0, *np.flatnonzero(inputs == start_id), length})
        documents += [(index, start, stop) for start, stop in itertools.pairwise(edges)]

    def spread(values, filler=0):
        alone = np.full((len(documents), *values.shape[1:]), filler, values.dtype)
        for place, (index, start, stop) in enumerate(documents):
            alone[place, : stop - start] = values[index, start:stop]
        return alone

    annotations = {name: spread(values) for name, values in sequences.annotations.items()}
    return AnnotatedSequences(spread(sequences.inputs), spread(sequences.targets, -1), annotations)


def loss_and_gradients(trainer, sequences):
    loss = trainer.compute_gradients(trainer.batcher.prepare(sequences))[1]
    return {"loss": loss} | {name: shard.tensor for name, shard in trainer.gradients().items()}


def errors_against_documents_alone(documents, folder, changes):
    """Return the errors of a packed step by name, with the mask and without."""
    changes = changes | {"train__batch_rows": 24, "train__micro_rows": 12}
    session = open_session(documents, folder, **changes, **MASK)
    masked, plain = with_random_weights(session), with_random_weights(open_session(documents, folder, **changes))
    packed = session.samples(range(6))
    expected = loss_and_gradients(plain, one_by_one(packed, Tokenizer.load(documents / "tokenizer.json").bos_id))
    steps = loss_and_gradients(masked, packed), loss_and_gradients(plain, packed)
    return [{name: relative_error(step[name], expected[name]) for name in expected} for step in steps]


@pytest.mark.parametrize("kind", [*QUICK_KINDS, *slow_cases(*sorted(KINDS.keys() - QUICK_KINDS))])
def test_a_step_equals_that_of_the_documents_alone(documents, tmp_path, kind):
    masked, unmasked = errors_against_documents_alone(documents, tmp_path, KINDS[kind])
    assert masked["loss"] < 1e-6
    assert {name: error for name, error in masked.items() if not error < 1e-4} == {}
    assert max(unmasked.values()) > 0.1


def test_so_does_one_of_long_sequences(documents, tmp_path, as_if_long):
    masked, _ = errors_against_documents_alone(documents, tmp_path, KINDS["windows"])
    assert max(masked.values()) < 1e-4


def test_positions_begin_anew_with_each_document_and_each_sequence():
    tokens = torch.tensor([[5, 5, 9, 5, 9, 9, 5], [9, 5, 5, 5, 5, 5, 9], [5, 5, 5, 5, 5, 5, 5]])
    expected = [[0, 1, 0, 1, 0, 0, 1], [0, 1, 2, 3, 4, 5, 0], [0, 1, 2, 3, 4, 5, 6]]
    assert Boundaries.of_packed(tokens, start_id=9).query_positions().tolist() == expected


def test_padding_begins_no_documents_where_the_start_token_is_0(documents, tmp_path):
    batcher = replace(open_session(documents, tmp_path, **MASK).trainer.batcher, document_start=0)
    batch = batcher.prepare(np.array([[7, 0, 7, 0, 7, *[-1] * 19]]))
    assert batcher.boundaries(batch.inputs, None, 0).documents[:, -1].tolist() == [2, 0, 0, 0]


def test_memory_is_linear_in_the_length():
    def bytes_at(length):
        model = random_model(CPU.kernels.ops, context=length, windows="S", layers=2, width=16, head_dim=4)
        tokens = torch.randint(100, (1, length))
        tokens[0, length * 3 // 4] = 100
        saved = {}

        def note(tensor):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with LargestTensor() as largest, torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            model(tokens, Boundaries.of_packed(tokens, 100))
        return torch.tensor([largest.size, sum(saved.values())])

    assert (bytes_at(4096) / bytes_at(1024)).max() < 4.2


def compiled_and_eager(documents, folder, monkeypatch, **changes):
    """Return the losses of both, and how often blocks were compiled."""
    counter, compile_with = CompileCounterWithBackend("aot_eager"), torch.compile
    monkeypatch.setattr(torch, "compile", lambda call, **options: compile_with(call, backend=counter, **options))
    losses = []
    for choice in ("true", "false"):
        session = open_session(documents, folder, train__compile=choice, model__layers=2, **MASK, **changes)
        with_random_weights(session)
        losses.append([result.loss for result in session.steps(3)])
    return *losses, counter.frame_count


@pytest.mark.slow
@pytest.mark.parametrize("long", [False, True])
def test_blocks_compile_whole_and_once(documents, tmp_path, monkeypatch, request, long):
    if long:
        request.getfixturevalue("as_if_long")
    changes = KINDS["engram"] | {"memory__layers": "0", "model__windows": "SL", "train__recompute": long}
    compiled, eager, frames = compiled_and_eager(documents, tmp_path, monkeypatch, **changes)
    assert compiled == pytest.approx(eager, rel=1e-5)
    assert frames == 2  # a block with memory, and one without


@pytest.mark.parametrize(
    "changes", [{"model__windows": "SL"}, *slow_cases({"model__backbone": "llama", "memory__kind": "none"})]
)
def test_validation_and_eval_agree_on_a_checkpoint_its_export_and_their_import(documents, tmp_path, changes):
    summary = train(documents, tmp_path / "run", train__steps=4, model__layers=2, **changes, **MASK)
    export_model(open_model(str(tmp_path / "run")), tmp_path / "export", torch.float32, 10**9)
    import_model(open_model(str(tmp_path / "export")), tmp_path / "import")

    def bpb(name, text):
        return score_model(str(tmp_path / name), CPU, TextChoice([str(text)], "text", None, 0), [])["bpb"]

    scores = [bpb(name, documents) for name in ("run", "export", "import")]
    scores.append(bpb("export", documents.parent / "documents23/val.jsonl"))
    assert scores == pytest.approx([summary["val_bpb"]] * 4, rel=1e-6)
    unmasked = open_session(documents, tmp_path / "run", train__steps=4, model__layers=2, **changes).validate()
    assert unmasked.score.bpb != pytest.approx(summary["val_bpb"], rel=1e-5)


def test_an_analysis_keeps_documents_apart_too(documents):
    tokenizer = Tokenizer.load(documents / "tokenizer.json")
    probe = Probe(random_model(vocab_size=tokenizer.vocab_size, document_mask=True), tokenizer)
    (packed,), (alone,) = (probe.batches(probe.text(texts)) for texts in (["if x", "the class"], ["the class"]))
    assert relative_error(probe.run(packed).logits[:, -alone.tokens.shape[1] :], probe.run(alone).logits) < 1e-5


def test_a_resume_records_a_change_a_finished_run_refuses_one_and_a_branch_inherits_it(documents, tmp_path):
    run, short = tmp_path / "run", {"train__steps": 2, "model__layers": 1}
    train(documents, run, run__stop_after=1, **short)
    train(documents, run, **short, **MASK)
    assert metrics(run)[1]["changed_from"] == {"train.document_mask": False}
    assert open_model(str(run)).config.document_mask
    with pytest.raises(SettingsError, match=r"train\.document_mask is False but was True"):
        train(documents, run, **short)
    branch = open_session(documents, tmp_path / "branch", run__branch_from=str(run), model__layers=1, train__steps=3)
    assert branch.trainer.config.document_mask
