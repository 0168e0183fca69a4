"""The exact checks: search, the straight-through choice, incremental writes, and the loss with copies."""

import pytest
import torch
import torch.nn.functional as F

from megatron_mome.bank.answering import recording_reads
from megatron_mome.model import bank_codes
from megatron_mome.model.bank import Index
from megatron_mome.model.bank_choice import NULL, OFFER, Guide, Rules
from megatron_mome.model.bank_read import BankUse
from megatron_mome.model.loss import SummedLoss, capped_cross_entropy
from mome_launch.run.check import relative_error
from variants import BANKS, random_entries, random_model

TOKENS = torch.randint(6, (3, 70), generator=torch.manual_seed(1))


@pytest.mark.parametrize(("side", "count"), [(40, 16), (3, 16), (17, 1)])
def test_product_keys_find_what_brute_force_does(side, count):
    torch.manual_seed(0)
    queries, halves = torch.randn(50, 8), torch.randn(2, side, 4)
    keys = torch.cat([halves[0].repeat_interleave(side, 0), halves[1].repeat(side, 1)], 1)
    assert torch.equal(
        bank_codes.best_pairs(queries, halves, count), (queries @ keys.T).topk(min(count, side**2)).indices
    )


def test_the_codes_of_stored_models_are_fixed():
    assert bank_codes.scrambled(torch.tensor([0, 1])).tolist() == [0xE220A8397B1DCDAF - 2**64, 0x6E789E6AA1B965F4]
    assert bank_codes.token_codes(1, torch.device("cpu"))[0, :8].tolist() == [1, 1, 1, 1, -1, 1, -1, 1]


def test_the_noise_is_gumbel():
    noise = bank_codes.gumbel_noise(torch.arange(20_000), 4)
    assert (float(noise.mean()), float(noise.std())) == pytest.approx((0.5772, 1.2825), abs=0.02)
    won = (noise + torch.tensor([0.1, 0.2, 0.3, 0.4]).log()).argmax(1).bincount() / 20_000
    assert won.tolist() == pytest.approx([0.1, 0.2, 0.3, 0.4], abs=0.01)


@pytest.mark.parametrize("search", ["names", "cells"])
def test_writes_leave_the_index_that_a_rebuild_gives(search):
    bank, generator = random_model(**BANKS["content_bank"], bank_search=search).bank, torch.manual_seed(2)
    index = bank.index
    for count in (1, 1, 7, 40, 1):
        bank.write(torch.randperm(bank.capacity, generator=generator)[:count], random_entries(count, 12, generator))
        rebuilt = Index(bank.entries[:-1], 101, search == "cells", spans_in_cells=False)
        assert bank.index is index and torch.equal(index.filed, rebuilt.filed)
        assert all(map(torch.equal, index.described, rebuilt.described))


def test_a_search_of_every_cell_reads_what_the_scan_does():
    chosen = []
    for search in ("cells", "exact"):
        model = random_model(**BANKS["content_bank"] | {"bank_entries": 49}, bank_search=search, bank_probes=49)
        with recording_reads(model) as reads, torch.no_grad():
            model(TOKENS)
        chosen.append(reads[2][1])
    assert torch.equal(*chosen) and len(chosen[0].unique()) > 3


def test_a_fact_is_read_only_where_its_own_document_names_the_subject():
    model = random_model(**BANKS["content_bank"])
    model.bank.write(torch.arange(model.bank.capacity), torch.zeros(model.bank.capacity, 15))
    model.bank.write(
        torch.tensor([9, 5]), torch.tensor([[7, 8, 1, value, 100, *[0] * 7, 2, 1, 1] for value in (20, 21)])
    )
    model.reads()[-1].by_content.null_score.data.fill_(-2)
    with recording_reads(model) as reads, torch.no_grad():
        model(torch.tensor([[8, 7, 3, 7, 8, 3, 100, 3]]))
    assert reads[2][1].tolist() == [NULL] * 4 + [5, 5] + [NULL] * 2


@pytest.mark.parametrize("name", ["content_bank", "slot_bank"])
def test_training_reads_one_entry_and_every_weight_gets_a_gradient(name):
    model = random_model(**BANKS[name])
    if name == "content_bank":
        model.reads()[-1].by_content.null_score.data.fill_(0.7)  # spans are copied only where no fact is read
    entry = random_entries(TOKENS.numel(), 12, torch.manual_seed(3), only_facts=True).view(*TOKENS.shape, -1)
    places = torch.arange(TOKENS.numel()).view_as(TOKENS)
    guide = Guide(places >= 0, (places % 3 == 0) * OFFER * (name == "content_bank"), entry, places, places)
    use = BankUse(model.bank, guide, Rules(loss_scale=0.01))
    with torch.no_grad():
        hard = model(TOKENS, use=use).logits
        assert not torch.equal(hard, model(TOKENS, use=use._replace(rules=Rules())).logits)
    logits = model(TOKENS, use=use).logits
    assert relative_error(logits, hard) < 1e-6
    F.cross_entropy(logits.mT, TOKENS).backward()
    assert [name for name, weight in model.named_parameters() if not weight.grad.any()] == []


def test_the_loss_with_copies_is_that_of_the_mixed_logits():
    model, targets = random_model(**BANKS["content_bank"]), TOKENS.roll(-1, 1).flatten().clone()
    targets[::7] = -1
    output = model(TOKENS).flat()
    expected = F.nll_loss(output.logits, targets, ignore_index=-1, reduction="sum")
    log_copied, cost = output.copies.loss_terms(targets)
    got = SummedLoss.apply(output.hidden, model.output_matrix, targets, 101, 15.0, capped_cross_entropy, log_copied)
    got = got + cost.sum()
    assert relative_error(got, expected) < 1e-6 and (log_copied > -5).any()
    inputs = [output.hidden, output.copies.odds, output.copies.attention, model.output_matrix]
    for ours, theirs in zip(*(torch.autograd.grad(loss, inputs) for loss in (got, expected)), strict=True):
        assert relative_error(ours, theirs) < 1e-5


def test_a_span_is_found_wherever_it_stands_and_only_in_its_order():
    running = bank_codes.running_hashes(torch.tensor([[1, 2, 3, 4], [4, 3, 2, 1]]))
    spans = torch.tensor([[1, 2, 0, 0, 0], [3, 4, 0, 0, 0], [1, 2, 3, 4, 0], [2, 4, 0, 0, 0], [1, 2, 3, 4, 5]])
    lengths = torch.tensor([[2], [2], [4], [2], [5]])
    hashes = bank_codes.span_hashes(bank_codes.running_hashes(spans), 0 * lengths, lengths)
    found = bank_codes.span_starts(running, torch.arange(2), hashes.T.expand(2, -1), lengths.T.expand(2, -1)).any(2)
    assert found.tolist() == [[True, True, True, False, False], [False] * 5]
