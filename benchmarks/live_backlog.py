"""What a long queue costs the other pods, on a real control plane at the default settings.

Pods of whole cards fill every node. Each waiter wants more than half of a card, so the deletion of
a pod of one card makes room for exactly one waiter. One further node has cards that are too small
for any waiter, and so has room for the new pods.

Each time runs from just before the request that deletes or creates a pod, until a watch shows the
Binding. `benchmarks.backlog` times the leader's own part of this, with no API server.

    python -m benchmarks.live_backlog --nodes 1000
    python -m benchmarks.live_backlog --nodes 5000 --no-wait-for-conditions
"""

import argparse
import asyncio
import itertools
import logging
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence, Set
from pathlib import Path

import uvloop

from benchmarks import workload
from benchmarks.live_cluster import (
    CARD_GIB,
    CARDS,
    PODS,
    cpu_ms,
    describe_overruled,
    each_of,
    large_sandbox,
    overruled_nominations,
    peak_mib,
)
from gpudeck.kube.objects import Pod
from gpudeck.kube.watching import Watch
from gpudeck.sandbox.running import Sandbox
from tests.builders import cards, container, node, pod

_SMALL_NODE = node("small", cards("16Gi", CARDS))
_LEAST_WAITER_MIB, _MOST_WAITER_MIB = (CARD_GIB // 2 + 1) << 10, (CARD_GIB - 2) << 10
# A scheduler's work for a deletion may begin at once, or only after a backoff.
_NEW_POD_DELAYS_SECONDS = (0.0, 0.1, 0.5)
_PAUSE_SECONDS = 0.3
_IDLE_SECONDS = 5.0
_LAP_TIMEOUT_SECONDS = 120
_SETUP_TIMEOUT_SECONDS = 1800


class Sightings:
    """When the watch first showed each pod bound, and each waiter with a verdict."""

    def __init__(self) -> None:
        self.bound_s: dict[str, float] = {}
        self.waiters_bound_s: list[float] = []
        self.judged_s: dict[str, float] = {}
        """A waiter is judged once it has the condition PodScheduled, whether true or false."""
        self._changed = asyncio.Event()

    def put(self, item: Pod) -> None:
        name, now_s = item.metadata.name, time.perf_counter()
        is_waiter = name.startswith("waiter-")
        if item.spec.node_name and name not in self.bound_s:
            self.bound_s[name] = now_s
            self.waiters_bound_s += [now_s] * is_waiter
        if is_waiter and (item.spec.node_name or item.why_unscheduled):
            self.judged_s.setdefault(name, now_s)
        self._changed.set()

    def delete(self, item: Pod) -> None:
        """The pod's times stay."""

    def keep_only(self, uids: Set[str], *, version: int) -> None:
        """The times of deleted pods stay."""

    async def until(self, is_seen: Callable[[], bool], what: str, timeout_s: float) -> None:
        try:
            async with asyncio.timeout(timeout_s):
                while not is_seen():
                    self._changed.clear()
                    await self._changed.wait()
        except TimeoutError:
            raise SystemExit(f"gave up after {timeout_s} s of waiting for {what}") from None


class Backlog:
    def __init__(self, box: Sandbox, seen: Sightings) -> None:
        self._client, self._seen = box.client, seen
        self._schedulers = {
            "gpudeck": box.installation.scheduler.process,
            "kube-scheduler": box.installation.scheduler.kube_scheduler,
        }
        self._deletable = map("single-{}".format, itertools.count())

    async def fill(self, nodes: int, deletions: int) -> None:
        """Most nodes take one pod, so that the cluster fills quickly."""
        split_nodes = -(-deletions // CARDS)
        if split_nodes > nodes:
            raise SystemExit(f"{deletions} deletions need at least {split_nodes} nodes")
        await self._place([f"large-{number}" for number in range(nodes - split_nodes)], CARDS)
        await self._place([f"single-{number}" for number in range(split_nodes * CARDS)], 1)

    async def add_waiters(self, waiters: int, sizes: int) -> None:
        step_mib = max(1, (_MOST_WAITER_MIB - _LEAST_WAITER_MIB) // sizes)
        await each_of(
            self._create(f"waiter-{number}", f"{_LEAST_WAITER_MIB + number % sizes * step_mib}Mi")
            for number in range(waiters)
        )

    async def time_first_waiter(self) -> float:
        bound_before, began_s = len(self._seen.waiters_bound_s), time.perf_counter()
        await self._delete_one()
        await self._until_waiters_exceed(bound_before)
        return self._seen.waiters_bound_s[bound_before] - began_s

    async def time_new_pod(self, name: str, delay_s: float) -> float:
        bound_before = len(self._seen.waiters_bound_s)
        await self._delete_one()
        await asyncio.sleep(delay_s)
        began_s = time.perf_counter()
        await self._create(name, "1Gi")
        await self._seen.until(lambda: name in self._seen.bound_s, name, _LAP_TIMEOUT_SECONDS)
        await self._until_waiters_exceed(bound_before)
        return self._seen.bound_s[name] - began_s

    def cpu_ms(self) -> dict[str, float]:
        return {name: cpu_ms(process.pid) for name, process in self._schedulers.items()}

    def describe_cpu(self, before_ms: dict[str, float], *, per: float) -> str:
        spent = ((name, now_ms - before_ms[name]) for name, now_ms in self.cpu_ms().items())
        return ", ".join(f"{name} {spent_ms / per:.0f} ms" for name, spent_ms in spent)

    def describe_memory(self) -> str:
        peaks = ((name, peak_mib(process.pid)) for name, process in self._schedulers.items())
        return ", ".join(f"{name} {mib} MiB" for name, mib in peaks)

    async def _place(self, names: Sequence[str], whole_cards: int) -> None:
        wanted = len(self._seen.bound_s) + len(names)
        await each_of(self._create(name, whole_cards, {"not-models": "T4"}) for name in names)
        await self._seen.until(
            lambda: len(self._seen.bound_s) == wanted, "a full cluster", _SETUP_TIMEOUT_SECONDS
        )

    async def _until_waiters_exceed(self, count: int) -> None:
        await self._seen.until(
            lambda: len(self._seen.waiters_bound_s) > count, "a waiter", _LAP_TIMEOUT_SECONDS
        )
        await asyncio.sleep(_PAUSE_SECONDS)

    async def _create(
        self, name: str, size: int | str, options: dict[str, str] | None = None
    ) -> None:
        main = container("main", size)
        main["resources"]["requests"] = {"cpu": "1", "memory": "4Gi"}
        spec = {"nodeSelector": workload.POOL, "tolerations": workload.TOLERATIONS}
        await self._client.create(PODS, pod(name, main, options=options, **spec))

    async def _delete_one(self) -> None:
        path = f"{PODS}/{next(self._deletable)}"
        await self._client.call("DELETE", path, {"gracePeriodSeconds": 0})


def describe_times(times_s: Sequence[float]) -> str:
    p99_s = statistics.quantiles(times_s, n=100, method="inclusive")[98]
    median = f"median {statistics.median(times_s):.3f} s"
    return f"{median}, p99 {p99_s:.3f} s, worst {max(times_s):.3f} s, of {len(times_s)}"


def say(text: str) -> None:
    print(text, flush=True)


async def measure(flags: argparse.Namespace, box: Sandbox, seen: Sightings) -> None:
    backlog = Backlog(box, seen)
    await backlog.fill(flags.nodes, flags.deletions + flags.new_pods)
    began_s = time.perf_counter()
    await backlog.add_waiters(flags.waiters, flags.sizes)
    created_s = time.perf_counter()
    say(
        f"{flags.nodes:,} full nodes, and {flags.waiters:,} waiters of {flags.sizes:,} sizes, "
        f"which took {created_s - began_s:.0f} s to create"
    )
    if flags.wait_for_conditions:
        await seen.until(
            lambda: len(seen.judged_s) == flags.waiters, "the conditions", _SETUP_TIMEOUT_SECONDS
        )
        judged_s = max(seen.judged_s.values())
        say(
            f"Every waiter had its PodScheduled condition {judged_s - began_s:.0f} s after the "
            f"first was created, and {judged_s - created_s:.1f} s after the last"
        )
    judged_before = len(seen.judged_s)

    delays_s = itertools.islice(itertools.cycle(_NEW_POD_DELAYS_SECONDS), flags.new_pods)
    times_s = [await backlog.time_new_pod(f"new-{n}", each) for n, each in enumerate(delays_s)]
    latest_s = max(_NEW_POD_DELAYS_SECONDS)
    say(f"A new pod, up to {latest_s} s after a deletion: {describe_times(times_s)}")

    before_ms = backlog.cpu_ms()
    times_s = [await backlog.time_first_waiter() for _ in range(flags.deletions)]
    say(f"From a deletion until a waiter is bound: {describe_times(times_s)}")
    say(
        f"CPU for a deletion, the waiter's Binding and a pause of {_PAUSE_SECONDS} s: "
        f"{backlog.describe_cpu(before_ms, per=flags.deletions)}"
    )
    if not flags.wait_for_conditions:
        say(f"Waiters with a condition: {judged_before:,} at first, {len(seen.judged_s):,} by now")

    before_ms = backlog.cpu_ms()
    await asyncio.sleep(_IDLE_SECONDS)
    say(f"CPU for a second with no deletion: {backlog.describe_cpu(before_ms, per=_IDLE_SECONDS)}")
    overruled = describe_overruled(await overruled_nominations(box.installation.scheduler))
    say(f"Memory at most: {backlog.describe_memory()}; {overruled}")


async def run(flags: argparse.Namespace, folder: Path) -> None:
    async with large_sandbox(flags.nodes, folder, _SMALL_NODE) as box:
        # On a real cluster it has a machine of its own, and it would hear of every waiter.
        await box.plane.default_scheduler.stop()
        seen = Sightings()
        watching = asyncio.create_task(Watch(box.client, PODS, Pod, seen).run())
        try:
            await measure(flags, box, seen)
        finally:
            watching.cancel()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--waiters", type=int, default=15_000)
    parser.add_argument("--sizes", type=int, default=1000)
    parser.add_argument("--deletions", type=int, default=100, help="that are timed to a waiter")
    parser.add_argument("--new-pods", type=int, default=21, help="each follows a further deletion")
    parser.add_argument(
        "--wait-for-conditions",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="measure only once every waiter has its PodScheduled condition",
    )
    parser.add_argument("--dir", type=Path, help="keep the logs here")
    flags = parser.parse_args()
    if min(flags.deletions, flags.new_pods) < 2 or flags.waiters < flags.deletions + flags.new_pods:
        parser.error("give at least 2 deletions and 2 new pods, and a waiter for each of them")
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        uvloop.run(run(flags, flags.dir or Path(folder)))


if __name__ == "__main__":
    main()
