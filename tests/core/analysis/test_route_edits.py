"""Recording and editing, on models with random weights."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F

from megatron_mome.analysis.edits import CloseGate, Force, KnockOut, RouteAs, intervening
from megatron_mome.analysis.effects import freeze, sentence_effects, text_effect
from megatron_mome.analysis.probe import Probe
from megatron_mome.analysis.routes import Sites, recording
from megatron_mome.analysis.slot_usage import slot_usage
from megatron_mome.analysis.words import WordFinder, find_mention
from megatron_mome.errors import DivergedError
from megatron_mome.model.memory import RoutedMemory
from megatron_mome.model.read import memory_read
from megatron_mome.model.rows import token_rows
from megatron_mome.settings.fields import SettingsError
from mome_data.tokenizer import Tokenizer
from runs import LargestTensor
from variants import MOME, VARIANTS, random_model

ROUTED = [name for name, changes in VARIANTS.items() if isinstance(changes.get("memory", MOME), RoutedMemory)]
TOKENS = torch.randint(101, (2, 9), generator=torch.manual_seed(0))
TEXT = ["so the theme of the day, or the other", "bathe then", "all in the"]


@pytest.fixture(scope="module")
def tokenizer(data):
    return Tokenizer.find(data)


@pytest.fixture
def probe(tokenizer):
    return Probe(random_model(vocab_size=tokenizer.vocab_size), tokenizer)


def recorded(model, *edit, **where):
    with recording(model) as passes, intervening(model, *edit, **where):
        model(TOKENS)
    return passes[0]


@pytest.mark.parametrize("name", ROUTED)
def test_recorded_routes_rebuild_what_each_layer_adds_and_leave_no_trace(name):
    model, added = random_model(**VARIANTS[name]), []
    plain = model(TOKENS).hidden

    def watched(values, router_logits, gate_logits, lookup):
        mixed = memory_read(values, router_logits, gate_logits, lookup.table, lookup.rows, model.config.top_k)
        added.append(mixed - values)
        return mixed

    for memory in model.memories().values():
        memory.read = watched
    with recording(model) as passes:
        assert torch.equal(model(TOKENS).hidden, plain)
    for index, (table, rows, _) in enumerate(model.lookups(TOKENS).values()):
        routes = passes[0][:, index]
        mix = (table[rows[:, None, None], routes.slots] * routes.weights[..., None]).sum(2)
        torch.testing.assert_close(routes.gates[..., None] * mix, added[index])
    with pytest.raises(IndexError), recording(model), intervening(model, CloseGate()):
        model(TOKENS + 1000)
    assert all(memory.read is watched for memory in model.memories().values())
    assert not model._forward_hooks and not model._forward_pre_hooks


@pytest.mark.parametrize("name", ["mome", "llama_mome", "hidden_injection"])
@torch.no_grad()
def test_edits_equal_the_same_change_to_the_weights(name):
    def change_bias(memory, by):
        memory.router_bias.view(-1, memory.config.slots).add_(by)

    changes = [
        (CloseGate(), lambda memory: memory.table.weight.zero_()),
        (KnockOut(3), lambda memory: change_bias(memory, -500 * torch.eye(5)[3])),
        (Force(3), lambda memory: change_bias(memory, 1000 * torch.eye(5)[3] - 500)),
    ]
    model = random_model(**VARIANTS[name])
    for edit, change in changes:
        changed = copy.deepcopy(model)
        change(changed.memories()[2])
        with intervening(model, edit, Sites(layers=[2])):
            torch.testing.assert_close(model(TOKENS).hidden, changed(TOKENS).hidden)
        assert not torch.allclose(model(TOKENS).hidden, changed(TOKENS).hidden, atol=1e-3)


def test_an_edit_stays_at_its_tokens_and_sites():
    model, token = random_model(), int(TOKENS[1, 4])
    expected = torch.zeros(TOKENS.numel(), 2, 4, dtype=torch.bool)
    expected[TOKENS.flatten() == token, 1, 3] = True
    for at in token, token == TOKENS:
        assert torch.equal(recorded(model, CloseGate(), Sites([2], [3]), at=at).gates == 0, expected)
    donor = recorded(model, CloseGate())[5]
    assert (recorded(model, RouteAs(donor)).slots == donor.slots).all()


def test_freezing_gives_each_token_its_mean_route(probe):
    text = list(probe.text(TEXT * 3))
    batches, edit = list(probe.batches(text)), freeze(probe, text)
    (the,) = probe.tokenizer.encode(" the")
    mean = torch.cat([probe.record(each).router_logits[each.tokens.flatten() == the] for each in batches]).mean(0)
    tokens = torch.tensor([[200, the, 201, the]])
    with recording(probe.model) as passes:
        probe.model(tokens)
        with intervening(probe.model, edit):
            probe.model(tokens)
    plain, frozen = (routes.router_logits for routes in passes)
    torch.testing.assert_close(frozen[[0, 1, 3]], torch.stack([plain[0], mean, mean]))


@torch.no_grad()
def test_reported_losses_are_those_of_plain_passes(probe):
    rows = [[probe.tokenizer.bos_id, *probe.tokenizer.encode(text)] for text in TEXT]

    def losses(row):
        tokens = torch.tensor(row)
        return F.cross_entropy(probe.model(tokens[None, :-1]).logits[0], tokens[1:], reduction="none")

    before = [losses(row) for row in rows]
    with intervening(probe.model, Force(1)):
        changes = [losses(row) - plain for row, plain in zip(rows, before, strict=True)]
    mean, count = torch.cat(changes).mean().item(), sum(map(len, changes))
    error = math.sqrt(1.5 * sum((change - mean).sum() ** 2 for change in changes)) / count
    got = text_effect(probe, Force(1), rows)["all"]
    expected = [count, torch.cat(before).mean().item(), mean, error]
    keys = "tokens", "loss_before", "loss_change", "standard_error"
    assert [got[key] for key in keys] == pytest.approx(expected, abs=1e-5)

    (mention,) = probe.mentions("day", TEXT[:1])
    with intervening(probe.model, Force(1), at=torch.arange(len(rows[0]) - 1)[None] == mention.place):
        rest = losses(rows[0])[mention.place :]
    (effect,) = sentence_effects(probe, Force(1), "day", TEXT[:1])
    assert effect["rest"]["loss_after"] == pytest.approx(rest.mean().item(), abs=1e-5)
    assert sentence_effects(probe, Force(1), "the", TEXT[2:])[0]["rest"] is None


@pytest.mark.parametrize("name", ["mome", "experts_bigram_rows"])
def test_sentences_route_together_as_they_do_alone(tokenizer, name):
    probe = Probe(random_model(**VARIANTS[name], vocab_size=tokenizer.vocab_size), tokenizer)
    mentions = probe.mentions("the", ["in the", TEXT[0], "all in the"])
    with recording(probe.model) as passes:
        for mention in mentions:
            probe.model(torch.tensor([mention.tokens]))
    alone = [routes.router_logits[mention.place] for routes, mention in zip(passes, mentions, strict=True)]
    torch.testing.assert_close(probe.routes(mentions).router_logits, torch.stack(alone))


def test_a_mention_names_the_row_that_its_bigram_reads(tokenizer):
    model = random_model(**VARIANTS["experts_bigram_rows"], vocab_size=tokenizer.vocab_size)
    probe = Probe(model, tokenizer)
    (mention,) = probe.mentions("the", ["all in the"])
    (effect,) = sentence_effects(probe, CloseGate(), "the", ["all in the"])
    assert effect["row"] == token_rows(torch.tensor([mention.tokens]), model.config)[0, mention.place]


def test_only_whole_words_are_found(probe):
    assert find_mention(probe.tokenizer, "the", "é the theme, bathe").start == 2
    for word, sentence in [("café", "é le café noir"), ("銀行", "去銀行吧"), ("a.b", "a.b!")]:
        assert probe.tokenizer.decode(find_mention(probe.tokenizer, word, sentence).word_tokens).strip() == word
    for word, count in [("the", 3), ("theme", 1), ("them", 0)]:
        finder = WordFinder(probe.tokenizer, word)
        assert sum(int(finder(batch).sum()) for batch in probe.batches(probe.text(TEXT))) == count


def test_a_slots_contexts_are_those_that_prefer_it_most(probe):
    starts = ["so ", "all in ", "a day or ", "bathe then "]
    rows = [next(iter(probe.text(start + "the day"))) for start in starts]
    preferences = probe.routes(probe.mentions("the", [start + "the" for start in starts])).preferences
    slots = slot_usage(probe, rows, "the", Sites([2], [1, 3]), contexts=2)["word"]["slots"]
    for slot, scores in zip(slots, preferences[:, 1, [1, 3]].mean(1).T, strict=True):
        expected = [(starts[index], " day") for index in scores.topk(2).indices]
        assert [(context["before"], context["after"]) for context in slot["contexts"]] == expected


def test_usage_streams(probe):
    def largest(repeats):
        with LargestTensor() as watch:
            usage = slot_usage(probe, probe.text(text for _ in range(repeats) for text in TEXT), "the")
        assert {len(slot["contexts"]) for slot in usage["word"]["slots"]} == {3}
        return watch.size

    assert largest(150) == largest(50)


def test_mistakes_name_their_cause(probe):
    mistakes = {
        "no slot 5; use 0 to 4": lambda: recorded(probe.model, Force(5)),
        "no memory layer numbered 1; use 0, 2": lambda: recorded(probe.model, CloseGate(), Sites([1])),
        "no value head numbered -1": lambda: recorded(probe.model, CloseGate(), Sites(heads=[-1])),
        "must match": lambda: recorded(probe.model, CloseGate(), at=TOKENS.T > 0),
        "memory.kind is value": lambda: Probe(random_model(**VARIANTS["value"]), probe.tokenizer),
        "not a word of 'The theme'": lambda: probe.mentions("the", ["The theme"]),
        "word is empty": lambda: probe.mentions(" ", ["The theme"]),
        "reads at most 40": lambda: probe.mentions("the", ["the " * 50]),
        "never has ' zebra'": lambda: slot_usage(probe, probe.text(TEXT), "zebra"),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(SettingsError, match=message):
            mistake()
    probe.model.input_matrix.data.fill_(torch.nan)
    with pytest.raises(DivergedError):
        probe.routes(probe.mentions("the", TEXT[:1]))
