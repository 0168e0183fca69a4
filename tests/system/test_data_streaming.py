"""Training from a real S3 server, from compressed shards and from MDSWriter's."""

import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import threading
import types
from contextlib import ExitStack, suppress

import numpy as np
import pytest

from corpora import all_rows, make_documents, write_jsonl
from mome_data.cache import Item, ShardCache
from mome_data.dataset import Dataset
from mome_data.errors import DataError
from mome_data.order import SampleOrder
from mome_data.prepare import prepare
from processes import steps_recorded, wait_until
from runs import ENV, MOME, arguments_for, losses, train
from servers import RCLONE, S3Server

in_ci = bool(os.environ.get("CI"))
pytestmark = pytest.mark.skipif(not importlib.util.find_spec("streaming") and not in_ci, reason="see .ci/streaming")

SHARDS, SHARD_BYTES = 130, 4 * 6 + 4 * 48  # Five windows of 26 shards, each of 4 rows.
LIMIT = 53 * SHARD_BYTES


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    root = tmp_path_factory.mktemp("s3")
    source = write_jsonl(root / "a.jsonl", make_documents(200))
    options = {"vocab_size": 331, "seq_len": 23, "shard_bytes": 4 * 48, "max_tokens": SHARDS * 4 * 23}
    for name in ("plain", "zstd"):
        prepare(source, root / "bucket" / name, held_out_bytes=300, compress=name == "zstd", **options)
    return root / "bucket"


@pytest.fixture
def s3(bucket, monkeypatch):
    if not RCLONE and not in_ci:
        pytest.skip("needs rclone; see .ci/streaming")
    server = S3Server(bucket.parent)
    for name, value in server.env.items():
        monkeypatch.setenv(name, value)
    server.start()
    yield server
    finish_prefetching()
    server.stop()


@pytest.fixture
def cache(tmp_path):
    return ShardCache(tmp_path / "cache", LIMIT, patience=0.5)


@pytest.fixture(scope="module")
def streaming():
    sys.modules.setdefault("streaming.vision", types.ModuleType("streaming.vision"))  # It alone needs torchvision.
    return importlib.import_module("streaming")


def finish_prefetching():
    for thread in threading.enumerate():
        if thread.name == "prefetch":
            thread.join()


def cached_bytes(folder):
    total = 0
    for path in folder.glob("*.rows"):
        with suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


@pytest.mark.slow
def test_training_from_s3_survives_an_outage_a_kill_and_a_second_job(bucket, s3, tmp_path):
    changes = {"train__steps": 100_000, "checkpoint__every": 6, "model__layers": 2}
    caching = {"data__cache": tmp_path / "cache", "data__cache_gb": LIMIT / 1e9}
    log, sizes = tmp_path / "log", []

    def steps_done():
        sizes.append(cached_bytes(tmp_path / "cache"))
        return steps_recorded(tmp_path / "first")

    with ExitStack() as jobs, log.open("w") as errors:

        def start(name, **more):
            command = [*MOME, "train", *arguments_for("s3://bucket/zstd", tmp_path / name, **changes | caching | more)]
            job = jobs.enter_context(subprocess.Popen(command, env=ENV | s3.env, stdout=errors, stderr=errors))
            jobs.callback(job.kill)
            return job

        job = start("first")
        wait_until(lambda: steps_done() or job.poll())
        job.send_signal(signal.SIGSTOP)
        before_outage = steps_done()
        s3.stop()
        job.send_signal(signal.SIGCONT)
        wait_until(lambda: "Trying again" in log.read_text() or job.poll() is not None)
        assert steps_done() < before_outage + 24 and job.poll() is None, log.read_text()
        s3.start()
        wait_until(lambda: steps_done() >= before_outage + 27 or job.poll())
        job.kill()
        assert job.wait() == -signal.SIGKILL, log.read_text()
        last = steps_done() + 17
        together = [start("first", run__stop_after=last), start("second", run__stop_after=12)]
        assert [job.wait() for job in together] == [0, 0], log.read_text()

    train(bucket / "plain", tmp_path / "local", run__stop_after=last, **changes)
    assert losses(tmp_path / "first") == losses(tmp_path / "local")
    assert losses(tmp_path / "second") == losses(tmp_path / "local")[:12]
    assert LIMIT / 2 < max(*sizes, cached_bytes(tmp_path / "cache")) <= LIMIT < SHARDS * SHARD_BYTES / 2
    assert not any(b"hunter2" in path.read_bytes() for path in [log, *(tmp_path / "first").rglob("*.json*")])


@pytest.mark.slow
def test_a_mixture_from_a_bucket_equals_the_local_one_and_needs_room_for_each_set(bucket, s3, tmp_path):
    source = write_jsonl(tmp_path / "b.jsonl", make_documents(300)[200:])
    options = {"seq_len": 23, "shard_bytes": 4 * 48, "max_tokens": SHARDS * 4 * 23, "held_out_bytes": 300}
    prepare(source, bucket / "other", tokenizer=bucket / "plain", **options)

    def trained(name, root, room):
        mix = {f"{root}/plain": 2, f"{root}/other": 1}
        caching = {"data__cache": tmp_path / "cache", "data__cache_gb": room / 1e9}
        train("", tmp_path / name, data__mix=mix, train__steps=30, model__layers=1, **caching)
        return losses(tmp_path / name)

    with pytest.raises(DataError, match=r"data.mix: data.cache_gb=.* is too small"):
        trained("refused", "s3://bucket", LIMIT)
    assert trained("remote", "s3://bucket", 3 * LIMIT) == trained("local", bucket, 3 * LIMIT)
    assert cached_bytes(tmp_path / "cache") <= 3 * LIMIT


def test_the_next_window_is_fetched_ahead_and_each_shard_once(bucket, s3, cache, tmp_path, monkeypatch):
    local, remote = Dataset(bucket / "plain"), Dataset("s3://bucket/plain/", cache)
    assert remote.fingerprint == local.fingerprint
    assert remote.tokenizer_path.read_bytes() == local.tokenizer_path.read_bytes()
    remote.tokenizer_path.unlink()
    assert remote.tokenizer_path.exists()

    order, window, seen = SampleOrder(remote.train, 3), 26 * 4, set()
    for start in range(0, 3 * window, 8):
        indices = order.rows(start, start + 8)
        finish_prefetching()
        before = set((tmp_path / "cache").glob("*.rows"))
        assert (remote.train.rows(indices) == local.train.rows(indices)).all()
        assert set((tmp_path / "cache").glob("*.rows")) == before
        seen |= {(path, path.stat().st_ino) for path in before}
    assert len(seen) == 4 * 26

    s3.stop()
    ahead = SampleOrder(local.train, 3).rows(3 * window, 5 * window)
    assert (remote.train.rows(ahead[:window]) == local.train.rows(ahead[:window])).all()
    with pytest.raises(DataError, match=r"Cannot fetch s3://bucket/plain/train/shard.*failed for 0\.5 seconds"):
        remote.train.rows(ahead[window:])


def test_mistakes_with_a_bucket_are_named(bucket, s3, cache, tmp_path, monkeypatch):
    with pytest.raises(DataError, match="s3://bucket/nothing is not a prepared data set"):
        Dataset("s3://bucket/nothing", cache)
    with pytest.raises(DataError, match=r"cache_gb=.* too small: .* 52 of these shards"):
        Dataset("s3://bucket/plain", ShardCache(tmp_path, 51 * SHARD_BYTES))
    for address in ("s3://tester:hunter2@bucket/plain", "s3://bucket/plain?key=hunter2"):
        with pytest.raises(DataError, match="s3://bucket/plain holds credentials"):
            Dataset(address, cache)

    copy = shutil.copytree(bucket / "plain", bucket / "damaged") / "train"
    (copy / "shard.00000.mds").write_bytes((copy / "shard.00001.mds").read_bytes())
    (copy / "shard.00002.mds").unlink()
    split = Dataset("s3://bucket/damaged", cache).train
    for _ in range(2):
        with pytest.raises(DataError, match=r"shard\.00000\.mds is damaged"):
            split.rows([0])
    with pytest.raises(DataError, match=r"Cannot fetch .*shard\.00002\.mds.*Check the address"):
        split.rows([8])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(DataError, match="credentials"):
        Dataset("s3://bucket/plain", cache)


def test_the_cache_clears_dead_downloads_and_leaves_other_files(tmp_path):
    dead = tmp_path / f"{'a' * 32}.90.partial"
    dead.mkdir()
    (tmp_path / "mine.rows").write_bytes(bytes(500))
    cache = ShardCache(tmp_path, 100)
    items = [Item(key, key * 32, 40, 40, lambda scratch, key=key: key.encode() * 40) for key in "abc"]
    for item in items:
        with cache.open(item) as file:
            assert file.read() == item.name.encode() * 40
    assert sorted(path.name[0] for path in tmp_path.glob("*.rows")) == ["b", "c", "m"] and not dead.exists()
    (tmp_path / f"{'c' * 32}.rows").write_bytes(b"cut")
    with cache.open(items[2]) as file:
        assert file.read() == b"c" * 40


def test_a_cache_that_jobs_fight_over_is_reported(tmp_path, caplog):
    ours, theirs = ShardCache(tmp_path, 40), ShardCache(tmp_path, 40)
    first, second = (Item(key, key * 32, 40, 40, lambda scratch: bytes(40)) for key in "ab")
    ours.prefetch([first])
    finish_prefetching()
    theirs.open(second).close()
    assert not caplog.text
    ours.open(first).close()
    assert "Raise data.cache_gb" in caplog.text


def test_a_compressed_folder_is_the_same_data_set(bucket, cache):
    plain, packed = Dataset(bucket / "plain"), Dataset(bucket / "zstd", cache)
    assert packed.fingerprint == plain.fingerprint and not list((bucket / "zstd").rglob("*.mds"))
    assert (all_rows(packed.train) == all_rows(plain.train)).all()


@pytest.mark.slow
def test_reading_loads_no_transformers_and_explains_a_missing_package(bucket, tmp_path):
    def run(first, last):
        script = (
            f"import sys; {first}; from mome_data.dataset import Dataset; Dataset(sys.argv[1]).val.rows([0]); {last}"
        )
        command = [sys.executable, "-c", script, bucket / "zstd"]
        return subprocess.run(command, env=ENV | {"TMPDIR": str(tmp_path)}, capture_output=True, text=True)

    modules = run("pass", "print(*sys.modules)").stdout.split()
    assert "zstd" in modules and not {"transformers", "streaming"} & set(modules)
    assert "pip install --no-deps mosaicml-streaming" in run("sys.modules['brotli'] = None", "pass").stderr


@pytest.mark.parametrize("name", ["plain", "zstd"])
def test_our_shards_open_in_a_stock_streaming_dataset(bucket, s3, streaming, tmp_path, name):
    stock = streaming.StreamingDataset(
        remote=f"s3://bucket/{name}", local=str(tmp_path), split="val", batch_size=1, validate_hash="xxh64"
    )
    ours = all_rows(Dataset(bucket / "plain").val)
    assert len(ours) > 4 and (np.stack([sample["tokens"] for sample in stock]) == ours.astype(np.uint16)).all()


def write_mds(streaming, folder, rows, columns, **options):
    others = {"source": lambda row: "x" * int(row[1] % 5), "number": lambda row: 7}
    with streaming.MDSWriter(out=str(folder), columns=columns, size_limit=2000, **options) as writer:
        for row in rows:
            writer.write({name: others[name](row) if name in others else row for name in columns})
    return folder


@pytest.mark.parametrize(
    ("dtype", "columns", "options"),
    [
        ("uint16", {"tokens": "ndarray:uint16:24"}, {"hashes": ["sha1"]}),
        ("int32", {"tokens": "ndarray:int32"}, {"compression": "zstd"}),
        ("int64", {"input_ids": "ndarray", "number": "int", "source": "str"}, {"compression": "gz:6"}),
        ("int32", {"number": "int", "source": "str", "tokens": "ndarray:int32:24"}, {}),
    ],
)
def test_mds_writers_shards_give_their_rows(bucket, streaming, cache, tmp_path, dtype, columns, options):
    rows = all_rows(Dataset(bucket / "plain").train)[:80]
    folder = write_mds(streaming, tmp_path / "mds", rows.astype(dtype), columns, **options)
    dataset = Dataset(folder, cache, tokenizer=bucket / "plain")
    assert (dataset.seq_len, dataset.vocab_size, dataset.val) == (23, 331, None)
    assert len(dataset.train.shard_starts) > 3 and (all_rows(dataset.train) == rows).all()


def test_rewritten_mds_shards_are_not_served_from_the_cache(bucket, streaming, cache, tmp_path):
    rows = np.ones((60, 24), np.int32)
    for last in (2, 3):
        rows[-1] = last
        shutil.rmtree(tmp_path / "mds", ignore_errors=True)
        folder = write_mds(streaming, tmp_path / "mds", rows, {"tokens": "ndarray:int32"})
        assert (all_rows(Dataset(folder, cache, tokenizer=bucket / "plain").train) == rows).all()


def test_mds_writers_shards_train_from_a_bucket(bucket, s3, streaming, tmp_path):
    rows = all_rows(Dataset(bucket / "plain").train)
    for split, part in {"train": rows[:200], "val": rows[200:220]}.items():
        write_mds(streaming, bucket / "theirs" / split, part, {"tokens": "ndarray:int32"}, compression="zstd")
    changes = {"data__cache": str(tmp_path / "cache"), "train__steps": 12}
    with pytest.raises(DataError, match=r"name their tokenizer in data\.tokenizer"):
        train("s3://bucket/theirs", tmp_path / "run", **changes)
    summary = train("s3://bucket/theirs", tmp_path / "run", data__tokenizer=str(bucket / "plain"), **changes)
    assert losses(tmp_path / "run")[-1] < losses(tmp_path / "run")[0] - 0.5 and summary["val_bpb"] > 0


def test_a_run_on_mds_writers_shards_resumes_with_the_tokenizer_that_it_began_with(bucket, streaming, tmp_path):
    rows = all_rows(Dataset(bucket / "plain").train)[:80]
    shards = write_mds(streaming, tmp_path / "mds", rows, {"tokens": "ndarray:int32"})
    file = shutil.copyfile(bucket / "plain/tokenizer.json", tmp_path / "tokenizer.json")
    changes = {"data__tokenizer": str(file), "data__cache": str(tmp_path / "cache"), "train__steps": 2}
    train(shards, tmp_path / "run", run__stop_after=1, **changes)
    file.write_bytes(file.read_bytes() + b"\n")  # Another fingerprint, as another release of transformers may give.
    train(shards, tmp_path / "run", **changes)
    assert len(losses(tmp_path / "run")) == 2


@pytest.mark.parametrize(
    ("rows", "encoding", "message"),
    [
        ([np.arange(5), np.arange(4)], "ndarray", "a sequence of 4 ids, and the first has 5"),
        ([np.arange(5), np.arange(327, 332)], "ndarray", "the id 331"),
        ([np.arange(-1, 4)], "ndarray", "the id -1"),
        ([np.ones(5)], "ndarray", "not a sequence of ids"),
        (["some text"], "str", r"no column of token ids.*tokens \(str\)"),
        ([[1, 2]], "pkl", "no column of token ids"),
    ],
)
def test_other_mds_shards_are_refused(bucket, streaming, cache, tmp_path, rows, encoding, message):
    folder = write_mds(streaming, tmp_path / "mds", rows, {"tokens": encoding})
    with pytest.raises(DataError, match=message):
        all_rows(Dataset(folder, cache, tokenizer=bucket / "plain").train)


def test_mds_shards_without_checksums_may_not_change_under_a_job(bucket, streaming, cache, tmp_path):
    folder = write_mds(streaming, tmp_path / "mds", np.ones((60, 24), np.int32), {"tokens": "ndarray:int32"})
    dataset = Dataset(folder, cache, tokenizer=bucket / "plain")
    shutil.rmtree(folder)
    write_mds(streaming, folder, np.full((60, 24), 2, np.int32), {"tokens": "ndarray:int32"})
    with pytest.raises(DataError, match="written again after this job started"):
        all_rows(dataset.train)
