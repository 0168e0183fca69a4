"""Which source each sample of a mixture comes from, and where in it."""

import random
from collections import Counter

import numpy as np
import pytest

from mome_data import order
from mome_data.dataset import Dataset
from mome_data.errors import DataError
from mome_data.interleave import Interleave
from mome_data.mixture import ROWS_PER_SOURCE, MixedOrder, Mixture, Places, short_names, weights_of
from mome_data.order import SampleOrder


def names_of(interleave, start, stop):
    by_place = {place: name for name, (_, places) in interleave.deal(start, stop).items() for place in places}
    return [by_place[place] for place in range(stop - start)]


@pytest.fixture(scope="module")
def sets(make_data):
    first = make_data(3000)
    return [Dataset(path) for path in (first, make_data(1500, tokenizer=first), make_data(900, tokenizer=first))]


def mixed(sets, *weights):
    return Mixture({f"data/{index}": pair for index, pair in enumerate(zip(sets, weights, strict=False))})


@pytest.mark.parametrize("seed", range(30))
def test_no_source_drifts_from_its_share_and_a_sample_is_found_without_those_before_it(seed):
    draw = random.Random(seed)
    count = draw.choice([2, 3, 5, 100])
    weights = {str(name): draw.choice([1, draw.random(), 1.6**-name]) for name in range(count)}
    interleave, total = Interleave(weights), sum(weights.values())
    start = draw.choice([0, draw.randrange(10**11)])
    names = names_of(interleave, start, start + 300)
    for stop in range(0, 300, 23):
        counts = interleave.counts(start + stop)
        assert Counter(counts) == Counter(interleave.counts(start)) + Counter(names[:stop])
        assert all(abs(counts[name] - (start + stop) * weight / total) < 1.7 for name, weight in weights.items())
        assert names_of(interleave, start + stop, start + stop + 1) == [names[stop]]


def test_a_batch_that_can_hold_the_shares_holds_them_exactly():
    interleave = Interleave({"large": 0.5} | {str(name): 0.005 for name in range(100)})
    for start in (0, 200, 77, 10**10):
        counts = Counter(names_of(interleave, start, start + 200))
        assert (counts.pop("large"), set(counts.values()), len(counts)) == (100, {1}, 100)
        assert names_of(interleave, start, start + 16).count("large") == 8


def test_the_interleaving_is_part_of_the_format():
    for weights in ({"a": 0.5, "b": 0.3, "c": 0.2}, {"c": 2, "unread": 0, "b": 3, "a": 5}):
        assert "".join(names_of(Interleave(weights), 0, 10)) == "abacabacab"


def test_sorting_in_bands_leaves_the_order_as_it_is(sets, monkeypatch):
    split = sets[0].train
    whole = SampleOrder(split, 3).rows(0, 3 * len(split))
    monkeypatch.setattr(order, "_BAND_ROWS", 1)  # so that some bands are empty
    assert SampleOrder(split, 3).rows(0, 3 * len(split)).tolist() == whole.tolist()


def test_each_source_is_read_as_it_would_be_alone_also_through_a_change_of_weights(sets):
    stages = [mixed(sets, 3, 1), mixed(sets, 0, 1, 2), mixed(sets, 1, 1, 1)]
    places, read = Places(), []
    for index, mixture in enumerate(stages):
        numbers = range(50 * index, 50 * index + 50)
        read.append(MixedOrder(mixture, 7, places).read(numbers))
        places = places.at(numbers.stop, weights_of(mixture))
    sequences, rows = map(np.concatenate, zip(*read, strict=True))

    for dataset in sets:
        its = rows // ROWS_PER_SOURCE == list(places.taken).index(dataset.fingerprint)
        alone = SampleOrder(dataset.train, 7).rows(0, places.taken[dataset.fingerprint])
        assert (rows[its] % ROWS_PER_SOURCE).tolist() == alone.tolist()
        assert np.array_equal(sequences[its], dataset.train.rows(alone))


def test_a_mixture_is_known_by_its_shares(sets):
    assert mixed(sets, 0.7, 0.3).fingerprint == mixed(sets[1::-1], 3, 7).fingerprint != mixed(sets, 3, 7).fingerprint
    assert mixed(sets, 2, 0).fingerprint == sets[0].fingerprint


def test_sets_that_do_not_go_together_are_refused_by_name(sets, make_data):
    others = {
        "another tokenizer than data/0": make_data(2500),
        "sequences of 16 tokens, and data/0 of 23": make_data(900, seq_len=16, tokenizer=sets[0].path),
        "the same data set as data/0": sets[0].path,
    }
    for message, path in others.items():
        with pytest.raises(DataError, match=f"data/1 (has|is) {message}"):
            mixed([sets[0], Dataset(path)], 1, 1)


def test_sources_get_the_shortest_names_that_tell_them_apart():
    paths = ["data/web/", "s3://bucket/en/books", "/data/de/books", "web2"]
    assert short_names(paths) == ["web", "en/books", "de/books", "web2"]
