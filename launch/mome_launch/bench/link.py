"""Real training steps on CPU ranks, over a link that is as slow beside their compute as a cluster's."""

import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from statistics import median
from typing import Any, NamedTuple

from megatron_mome.model.size import count_parameters
from megatron_mome.planning.plan import make_estimator
from megatron_mome.planning.shape import table_parameters
from megatron_mome.settings.schema import Settings
from mome_data.dataset import Dataset
from mome_data.mixture import heaviest_set
from mome_launch.bench.namespace import Loopback
from mome_launch.bench.timing import results_on
from mome_launch.cluster.failure import waking_peers_on_error
from mome_launch.cluster.fit import require_room_to_train
from mome_launch.cluster.hardware import device_name
from mome_launch.run.plan import cluster_of
from mome_launch.run.preflight import Start
from mome_launch.run.session import Session
from mome_launch.run.training import join


class Stretch(NamedTuple):
    """The mean step of several in a row. Bytes are those of all ranks together."""

    seconds: float
    sent: float  # by the loopback's counter
    sent_for_tables: float  # by the tables' own count


def time_links(
    settings: Settings, dataset: Dataset, shares: Sequence[float], rounds: int, steps: int
) -> dict[str, Any] | None:
    """Time stretches of `steps` steps, in turns without a throttle and on each link.

    On a link, sending the dense weights once takes its share of an unthrottled step.
    Every rank must call it, and all but rank 0 get None.
    """
    loopback = Loopback()
    world, backend = join(settings)
    with waking_peers_on_error(world):
        require_room_to_train(settings, dataset, world.size, backend)
        stretches = 1 + rounds * (1 + len(shares))  # the first sets the links' rates
        settings = replace(settings, train=replace(settings.train, steps=stretches * (steps + 1)))
        session = Session(settings, dataset, Start(None, resumes=False), world, backend)
        run = ThrottledRun(session, loopback, steps)

        config = session.trainer.config
        dense_parameters = count_parameters(config) - table_parameters(config)
        # For every rank to have all weights, each weight must reach all ranks but its owner.
        deliveries = dense_parameters * (world.size - 1)
        weights_once = deliveries * backend.dtype.itemsize
        step_seconds = run.stretch(None).seconds
        rates = [None, *(weights_once / (share * step_seconds) for share in shares)]

        by_round = []
        for number in range(1, rounds + 1):
            by_round.append([run.stretch(rate) for rate in rates])
            if world.rank == 0:
                times = ", ".join(f"{1000 * stretch.seconds:,.0f}" for stretch in by_round[-1])
                print(f"Round {number} of {rounds}: {times} ms/step", file=sys.stderr)
        run.finish()
        world.leave()
    if world.rank != 0:
        return None

    medians = [_typical(of_link) for of_link in zip(*by_round, strict=True)]
    unthrottled = medians[0].seconds
    # Each round has its own ratio, so that a machine whose speed drifts slows both sides alike.
    slowdowns = [median(turns[link].seconds / turns[0].seconds for turns in by_round) for link in range(len(rates))]
    rows = [
        {
            "link_share": weights_once / rate / unthrottled if rate else None,
            "link_gbit": 8 * rate / world.size / 1e9 if rate else None,
            "step_ms": 1000 * stretch.seconds,
            "slowdown": slowdown,
            "sent_bytes": stretch.sent / world.size,
            "bytes_per_parameter": (stretch.sent - stretch.sent_for_tables) / deliveries,
        }
        for rate, stretch, slowdown in zip(rates, medians, slowdowns, strict=True)
    ]
    hardware = _plan_steps(session, rows)
    dtype = str(backend.dtype).removeprefix("torch.")
    device = f"{world.size} x {device_name(backend.device)}; {dense_parameters:,} dense parameters in {dtype}"
    return results_on(backend.device, rows) | {"device": device, "plan_options": hardware}


def _plan_steps(session: Session, rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Add to each throttled row the step that `mome plan` predicts. Return the options that give it, but `network`.

    Only the compute rate is fitted, and only to the unthrottled step in the first row.
    """
    hardware: dict[str, Any] = {"gpus": session.world.size, "gpus_per_node": 1, "link_use": 1, "mfu": 1}

    def planned(**rates: Any) -> dict[str, float]:
        estimate = make_estimator(session.settings, heaviest_set(session.dataset), cluster_of(**hardware | rates))
        return estimate(session.settings)["step_seconds"]

    unthrottled, *throttled = rows
    at_one_tflops = planned(tflops=1)
    teraflop = at_one_tflops["compute"] + at_one_tflops["bubble"] + at_one_tflops["dense_update"]
    hardware["tflops"] = float(f"{1000 * teraflop / unthrottled['step_ms']:.4g}")

    unthrottled |= {"planned_ms": None, "plan_error": None}
    for row in throttled:
        row["planned_ms"] = 1000 * planned(network=row["link_gbit"])["total"]
        row["plan_error"] = row["planned_ms"] / row["step_ms"] - 1
    return hardware


class ThrottledRun:
    """One training run whose link changes between stretches of steps. Every rank must make the same calls."""

    def __init__(self, session: Session, loopback: Loopback, steps: int) -> None:
        self._world, self._layout = session.world, session.trainer.layout
        self._loop = session.steps(session.settings.train.steps)
        self._loopback, self._steps = loopback, steps

    def stretch(self, bytes_per_s: float | None) -> Stretch:
        """Time some steps on a link of this rate, or with None on the bare loopback."""
        if self._world.rank == 0:
            self._loopback.throttle(bytes_per_s)
        # A step's weights may still travel during the next. After one untimed step, the stretch takes over as much
        # unfinished traffic as it leaves behind.
        next(self._loop)
        before = self._counters()
        for _ in range(self._steps):
            next(self._loop)
        mine = Stretch(*((end - start) / self._steps for start, end in zip(before, self._counters(), strict=True)))

        ranks = self._world.gather(mine)
        return ranks[0]._replace(sent_for_tables=sum(rank.sent_for_tables for rank in ranks))

    def finish(self) -> None:
        """Let the loop end, as it does in a real run."""
        next(self._loop, None)

    def _counters(self) -> tuple[float, int, int]:
        for_tables = self._layout.table_group.traffic.sent + self._layout.table_replicas.traffic.sent
        return time.perf_counter(), self._loopback.bytes_sent(), for_tables


def _typical(stretches: Sequence[Stretch]) -> Stretch:
    return Stretch(*map(median, zip(*stretches, strict=True)))
