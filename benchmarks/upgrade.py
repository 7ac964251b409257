"""An upgrade from an earlier commit of gpudeck, hand-overs and a rollback, all under load.

Each step applies that commit's own chart, and then replaces the two replicas and one node's agent
in turn, so old and new run side by side. The other agents are always of this checkout.

    python -m benchmarks.upgrade --commit 9593450
"""

import argparse
import asyncio
import itertools
import logging
import random
import signal
import subprocess
import tempfile
import time
from collections import deque
from pathlib import Path
from unittest import mock

import uvloop

from benchmarks.live_cluster import BindingTimes
from gpudeck.kube.apply import Json, collection_of
from gpudeck.kube.errors import ApiError, KubeError
from gpudeck.kube.objects import Object, Pod
from gpudeck.kube.watching import Watch
from gpudeck.model.settings import Settings
from gpudeck.sandbox import installation
from tests import builders as b
from tests.faults.churn import PODS, needing
from tests.faults.rig import Rig, two_replicas

_CHECKOUT = Path(__file__).parents[1]
_PERIOD_SECONDS = 0.1
_PODS_ALIVE = 100
# Each with the cards that it needs, and its MiB on each.
_SHAPES = [
    (b.pod("", "3Gi"), 1, 3072),
    (b.pod("", 1), 1, 0),
    (b.pod("", {b.GPUSHARE_MEMORY: 4}), 1, 4096),
    (b.pod("", {b.VOLCANO_MEMORY: 2000}), 1, 2000),
    (b.pod("", {"nvidia.com/gpu": 2, "nvidia.com/gpumem": 3000}), 2, 3000),
]


class Load:
    """Pods that always fit. Every fiftieth stays to the end."""

    def __init__(self, rig: Rig) -> None:
        self.bound = BindingTimes()
        self.faults: list[str] = []
        self.alive, self.staying = deque[str](), list[str]()
        self._client = rig.client

    async def run(self) -> None:
        chance, query = random.Random(0), {"fieldSelector": "spec.nodeName!="}
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(Watch(self._client, PODS, Object, self.bound, query).run())
            for number in itertools.count():
                manifest, *needs = chance.choice(_SHAPES)
                tasks.create_task(
                    self._turn_over(needing(manifest, f"pod-{number}", *needs), number)
                )
                await asyncio.sleep(_PERIOD_SECONDS)

    async def _turn_over(self, pod: Json, number: int) -> None:
        try:
            await self._client.create(PODS, pod)
        except KubeError as error:
            self.faults.append(f"a pod was refused: {error}")
            return
        (self.alive if number % 50 else self.staying).append(pod["metadata"]["name"])
        if len(self.alive) > _PODS_ALIVE:
            await self.check(name := self.alive.popleft())
            await self._client.call("DELETE", f"{PODS}/{name}", {"gracePeriodSeconds": 0})

    async def check(self, name: str) -> None:
        pod = await self._client.find(f"{PODS}/{name}", Pod)
        if pod is None or pod.is_leaving or pod.status.phase != "Running":
            self.faults.append(f"{name} is not running: {pod and pod.why_unscheduled}")

    def longest_pause_s(self, since_s: float) -> float:
        times_s = [
            since_s,
            *(bound_s for bound_s in self.bound.by_name.values() if bound_s > since_s),
            # The longest pause may be one that has not ended.
            time.perf_counter(),
        ]
        return max(later - earlier for earlier, later in itertools.pairwise(times_s))


class Releases:
    def __init__(self, rig: Rig) -> None:
        self._rig = rig
        self._numbers = itertools.count()

    async def roll_out(self, tree: Path, *, before: Path) -> None:
        """As Helm and then the Deployment and the DaemonSet do."""
        rig, environment = self._rig, {"PYTHONPATH": str(tree / "src")}
        earlier, objects = await self._rendered(before), await self._rendered(tree)
        with mock.patch.object(installation, "render", mock.AsyncMock(return_value=objects)):
            await rig.box.installation.configure(Settings())
        for path in {*map(_path_of, earlier)} - {*map(_path_of, objects)}:
            try:
                await rig.client.call("DELETE", path)
            except ApiError as error:
                if not error.is_not_found:
                    raise
        for old in list(rig.pods):
            await rig.add_pod(f"replica-{next(self._numbers)}", environment=environment)
            await asyncio.sleep(3)
            await old.stop(signal.SIGTERM)
            await old.relay.stop()
            rig.pods.remove(old)
            await asyncio.sleep(3)
        await rig.agent.stop(signal.SIGTERM)
        rig.agent.environment = environment
        rig.agent.start()
        await asyncio.sleep(5)

    async def _rendered(self, tree: Path) -> list[Json]:
        with mock.patch.object(installation, "CHART", tree / "charts" / "gpudeck"):
            helm = self._rig.plane.programs / "helm"
            return await installation.render(helm, {}, "--no-hooks", "--kube-version=1.34")


def _path_of(written: Json) -> str:
    return f"{collection_of(written)}/{written['metadata']['name']}"


async def measure(flags: argparse.Namespace, folder: Path) -> int:
    (old := folder / "old").mkdir(parents=True)
    archive = subprocess.check_output(["git", "archive", flags.commit], cwd=_CHECKOUT)
    subprocess.run(["tar", "x"], input=archive, cwd=old, check=True)
    described = {"nodes": [b.node("gpu-a", b.cards(count=8), count=20, labels={"pool": "gpu"})]}
    async with two_replicas(folder / "sandbox", described, Settings()) as rig:
        releases, load = Releases(rig), Load(rig)
        await releases.roll_out(old, before=_CHECKOUT)
        async with rig.checked() as checker:
            loading = asyncio.create_task(load.run())
            await asyncio.sleep(10)

            since_s = time.perf_counter()
            await releases.roll_out(_CHECKOUT, before=old)
            print(f"The upgrade's longest pause: {load.longest_pause_s(since_s):.1f} s", flush=True)
            for _ in range(flags.hand_overs):
                leader, since_s = await rig.leader(), time.perf_counter()
                await leader.stop(signal.SIGTERM)
                await asyncio.sleep(4)
                print(f"A hand-over's pause: {load.longest_pause_s(since_s):.1f} s", flush=True)
                await leader.start()
                await asyncio.sleep(3)
            since_s = time.perf_counter()
            await releases.roll_out(old, before=_CHECKOUT)
            print(f"The rollback's longest pause: {load.longest_pause_s(since_s):.1f} s")

            loading.cancel()
            await asyncio.sleep(3)
            await asyncio.gather(*map(load.check, [*load.alive, *load.staying]))
        faults = load.faults + checker.violations
    faults += (
        f"{log.name} has a traceback"
        for log in rig.plane.home.glob("*.log")
        if "Traceback" in log.read_text(errors="replace")
    )
    print(f"{len(load.bound.by_name):,} pods bound. Faults: {len(faults)}", *faults[:20], sep="\n")
    return int(bool(faults))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--commit", default="9593450")
    parser.add_argument("--hand-overs", type=int, default=6)
    parser.add_argument("--dir", type=Path, help="keep the logs here")
    flags = parser.parse_args()
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        raise SystemExit(uvloop.run(measure(flags, flags.dir or Path(folder))))


if __name__ == "__main__":
    main()
