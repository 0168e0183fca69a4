"""Training on text: the updatable region, and where text reads a fact."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from megatron_mome.bank.answering import recording_reads
from megatron_mome.bank.building import BankInputs
from megatron_mome.bank.fact_set import FactSet
from megatron_mome.bank.lessons import GuidedSamples, Lessons
from megatron_mome.bank.moving_average import Proposal, Reads
from megatron_mome.bank.spans import Sequences, consecutive_spans, span_entries
from megatron_mome.generation.decoder import Decoder
from megatron_mome.generation.generate import generate
from megatron_mome.generation.sampling import Sampling
from megatron_mome.model.bank import is_fact, is_span
from megatron_mome.model.bank_choice import NULL, OFFER, Guide, Rules
from megatron_mome.model.bank_read import BankUse
from megatron_mome.model.bank_spans import SpanIndex
from megatron_mome.settings.bank import BankSettings
from mome_checkpoints.bank_store import StoredBank
from mome_checkpoints.formats.export import export_model
from mome_checkpoints.load_model import load_model
from mome_checkpoints.open_model import open_model
from mome_data.dataset import Dataset
from mome_launch.run.bank_build import build_bank
from runs import CPU, open_session, stored_tensors, train
from variants import BANKS, random_entries, random_model

BANK = {"bank__entries": 2500, "bank__every": 2, "bank__frozen": 0.9, "bank__questions": 0.3, "bank__layers": "1"}


@pytest.mark.parametrize("mode", ["content", "slot"])
def test_facts_survive_and_every_other_entry_is_a_span_of_the_data(data, few_facts, tmp_path, mode):
    changes = BANK | {"bank__mode": mode, "bank__path": str(few_facts), "checkpoint__keep": 0, "checkpoint__every": 2}
    train(data, tmp_path / "run", train__steps=8, **changes)
    first, after = (stored_tensors(tmp_path / f"run/checkpoints/step-{step}") for step in (2, 8))
    entries, origins = after["bank.entries"], after["bank.origins"]
    assert torch.equal(entries[:2250], first["bank.entries"][:2250]) and entries[0].any()
    rows = Dataset(data).train
    written = entries[2250:-1, -3].nonzero().flatten() + 2250
    for entry, origin in zip(entries[written].long(), origins[written].long().tolist(), strict=True):
        assert entry[:15].tolist() == rows.rows(np.array([origin // 23]))[0, origin % 23 :][:15].tolist()
    assert len(written) > is_span(first["bank.entries"]).sum() > 2

    for with_text in (False, True):
        export_model(open_model(str(tmp_path / "run")), tmp_path / str(with_text), torch.float32, 10**9, with_text)
        editor = StoredBank(open_model(str(tmp_path / str(with_text)))).editor
        assert (len(list(editor.listing(facts=False))), len(list(editor.listing()))) == (len(written) * with_text, 12)


def test_a_round_replaces_an_entry_that_is_beaten_and_else_the_least_used(data, tmp_path):
    changes = {"bank__mode": "slot", "bank__entries": 400, "bank__frozen": 0.25}
    averages = open_session(data, tmp_path, **changes).trainer.hook.keeper.averages
    directions = F.normalize(torch.randn(331, 64, generator=torch.manual_seed(0)), dim=1)

    def span(token):
        return [token] * 15 + [330, 8, 0, 7]

    def decide(offers):
        proposals = [Proposal(1.0, 0, span(token), chosen) for token, chosen in offers]
        writes = averages.decide(proposals, lambda rows: directions[rows[:, 0]])
        return {place: proposal.row[0] for place, proposal in writes.items()}

    # Empty entries are filled at once, but a round replaces only 1% of a full region.
    unread = [(token, -1) for token in range(300, 310)]
    assert len(decide(unread)) == 10
    averages.bank.write(torch.arange(100, 400), torch.tensor([span(token) for token in range(300)]))
    assert len(decide(unread)) == 3

    averages.usage[:] = 1
    averages.usage[[7, 250]] = 0
    averages.count(Reads(torch.tensor([120, 130]), torch.ones(2), directions[[320, 30]]))
    assert decide([(5, 140), (320, 120), (321, 130), (321, -1)]) == {120: 320, 250: 321}


@pytest.mark.slow
def test_slot_queries_stay_apart_unless_the_papers_similarity_loss_is_on(data, tmp_path):
    def entries_read(folder, **changes):
        shape = {"bank__mode": "slot", "bank__entries": 400, "bank__frozen": 0, "bank__every": 2, "model__layers": 1}
        train(data, folder, recipe="explicitlm_demo", bank__path="", train__steps=80, **shape, **changes)
        model = load_model(open_model(str(folder)), CPU)
        with torch.no_grad(), recording_reads(model) as reads:
            model(torch.from_numpy(Dataset(data).train.rows(np.arange(20))).long().clamp(min=0))
        return len(reads[0][1].unique())

    assert entries_read(tmp_path / "default") > 4 * entries_read(tmp_path / "paper", bank__similarity=0.1)


def test_the_index_of_spans_finds_the_longest_match_that_a_scan_does():
    generator = torch.manual_seed(0)
    spans = torch.randint(6, (60, 11), generator=generator)
    recent = torch.randint(7, (300, 4), generator=generator)  # no span has a 6
    found = SpanIndex(span_entries(spans, 100).int(), 12).continuations(recent)

    grams = F.pad(spans, (2, 0), value=-2).unfold(1, 5, 1).flatten(0, 1)  # four tokens, and the next
    matches = (grams[:, :4] == recent[:, None]).flip(2).cumprod(2).sum(2)  # [positions, grams]
    longest = matches.amax(1)
    assert set(longest.tolist()) == {0, 1, 2, 3, 4}
    for position in (longest >= 2).nonzero().flatten():
        best = found.matches[position] == longest[position]
        expected = grams[matches[position] == longest[position], 4].tolist()
        assert best.any() and set(found.tokens[position, best].tolist()) <= set(expected)
        assert len(expected) > 8 or sorted(found.tokens[position, best].tolist()) == sorted(expected)


def test_writes_leave_the_index_of_spans_that_a_rebuild_gives():
    bank, generator = random_model(**BANKS["content_bank"]).bank, torch.manual_seed(2)
    index = bank.span_index
    for count in (1, 7, 100, 0, 1):
        bank.write(torch.randperm(bank.capacity, generator=generator)[:count], random_entries(count, 12, generator))
        assert bank.span_index is index and torch.equal(index.filed, SpanIndex(bank.entries, 12).filed)


def test_a_span_is_copied_and_named_until_it_is_deleted_and_half_of_training_goes_without_it():
    model, span = random_model(**BANKS["content_bank"]), torch.arange(20, 31)[None]
    model.bank.write(torch.tensor([9]), span_entries(span, 100))
    model.reads()[-1].span_copy.scorer_bias.data.fill_(20)

    def reads_and_predictions(tokens, use=None):
        with torch.no_grad(), recording_reads(model) as reads:
            predictions = model(tokens, use=use).logits.argmax(2)
        return reads[2][1].view_as(tokens), predictions

    ids, predictions = reads_and_predictions(span)
    assert ids[0].tolist() == [NULL, *[9] * 9, NULL] and torch.equal(predictions[:, 1:-1], span[:, 2:])
    assert list(generate(Decoder(model, 11), [20, 21], Sampling(9, temperature=0), set())) == span[0, 2:].tolist()

    tokens, places = span.expand(20, -1), torch.arange(220).view(20, 11)
    guide = Guide(places >= 0, 0 * places, torch.zeros(20, 11, 15, dtype=torch.int32), places, places)
    ids, _ = reads_and_predictions(tokens, BankUse(model.bank, guide, Rules(loss_scale=1.0)))
    assert (ids[:, 1:-1] == 9).float().mean() == pytest.approx(0.5, abs=0.1)

    model.bank.write(torch.tensor([9]), torch.zeros(1, 15))
    ids, predictions = reads_and_predictions(span)
    assert (ids == NULL).all() and not torch.equal(predictions[:, 1:-1], span[:, 2:])


def test_a_second_epoch_adds_no_spans_and_a_small_bank_fills_up(data, tmp_path):
    def spans_after_each_epoch(folder, **changes):
        session = open_session(data, folder, bank__mode="content", train__steps=100, **changes)
        keeper, rows = session.trainer.hook.keeper, Dataset(data).train
        text = torch.from_numpy(rows.rows(np.arange(len(rows)))).long()
        epoch = Sequences(text[:, :-1], text[:, 1:], torch.arange(text[:, 1:].numel()).view(len(text), -1))
        for _ in range(2):
            for batch in map(Sequences._make, zip(*(field.split(40) for field in epoch), strict=True)):
                keeper.write_spans(consecutive_spans(batch, keeper.bank, keeper.settings, keeper.world))
            yield int(is_span(keeper.bank.entries).sum())

    first, second = spans_after_each_epoch(tmp_path / "large", bank__entries=2**14)
    assert first == second > 40
    assert list(spans_after_each_epoch(tmp_path / "small", bank__entries=16, bank__frozen=0.75)) == [4, 4]


@pytest.mark.parametrize("name", ["content_bank", "slot_bank"])
def test_text_cannot_read_a_span_that_was_cut_from_it(name):
    model, tokens = random_model(**BANKS[name]), torch.randint(6, (1, 30), generator=torch.manual_seed(1))
    bank = model.bank
    bank.origins = torch.zeros(bank.capacity, dtype=torch.int64)

    def logits(origin):
        guide = Guide(tokens >= 0, 0 * tokens, torch.zeros(1, 30, 15, dtype=torch.int32), tokens, 0 * tokens + origin)
        with torch.no_grad(), recording_reads(model):
            return model(tokens, use=BankUse(bank, guide)).logits

    near, far = logits(100), logits(10**6)
    bank.write(torch.arange(bank.capacity), torch.zeros(bank.capacity, 15))
    assert torch.equal(near, logits(10**6)) and not torch.allclose(near, far, atol=1e-2)


@pytest.mark.parametrize("sentences", [False, True])
def test_only_a_reader_of_sentences_is_taught_to_read_no_fact_in_text(sentences):
    model = random_model(**BANKS["content_bank"], bank_sentences=sentences)
    tokens, places = torch.randint(6, (4, 30), generator=torch.manual_seed(1)), torch.arange(120).view(4, 30)
    text = Guide(places >= 0, 0 * places, torch.zeros(4, 30, 15, dtype=torch.int32), places, places)
    choice = model.reads()[-1].by_content
    choice.null_score.data.fill_(0.3)

    def share_that_reads_a_fact():
        with torch.no_grad(), recording_reads(model) as reads:
            model(tokens)
        return is_fact(model.bank.entries[reads[2][1]]).float().mean()

    assert share_that_reads_a_fact() > 0.5
    optimizer = torch.optim.Adam(choice.parameters(), lr=0.03)
    for _ in range(15):
        optimizer.zero_grad()
        output = model(tokens, use=BankUse(model.bank, text, Rules(loss_scale=1 / tokens.numel())))
        (0 * output.hidden).sum().backward()  # A read adds its own losses in the backward pass.
        optimizer.step()
    share = share_that_reads_a_fact()
    assert share < 0.02 if sentences else share > 0.5


@pytest.mark.parametrize("sentences", [False, True])
def test_an_entry_is_offered_for_the_end_of_an_answer_but_not_for_what_follows_in_a_sentence(tmp_path, sentences):
    (tmp_path / "facts.csv").write_text("France,capital,Paris")
    (tmp_path / "wordings.tsv").write_text("capital\t[X] is ruled from [Y].")
    build_bank(BankInputs([tmp_path / "facts.csv"], tmp_path / "wordings.tsv", held_out=0), tmp_path / "bank")
    facts = FactSet.load(tmp_path / "bank")
    lessons = Lessons(facts, BankSettings(mode="content", sentences=sentences, swap=0, hide=0), seed=0)
    samples = GuidedSamples(lessons, share=1, seq_len=256, length=facts.length, seed=0)(range(4), None)

    assert set(samples.action[samples.targets == facts.tokenizer.bos_id]) == {OFFER}
    left_to_the_model = samples.targets[(samples.targets >= 0) & (samples.action == 0)]
    assert set(left_to_the_model) == set(facts.tokenizer.encode(".") if sentences else [])
