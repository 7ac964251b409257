"""How long an ordinary pod takes to be bound beside awkward ones, on a real control plane.

There are 40 nodes of eight 16 GiB cards, each partly used. Each case has a cluster of its own.

    python -m benchmarks.awkward
    python -m benchmarks.awkward --cases huge-cpu hard-to-pack
"""

import argparse
import asyncio
import itertools
import logging
import random
import signal
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import uvloop

from benchmarks.live_cluster import PODS, each_of, peak_mib
from gpudeck.kube.errors import KubeError
from gpudeck.kube.objects import Pod
from gpudeck.model.clusters import parse_cluster
from gpudeck.sandbox.running import Sandbox, sandbox
from tests import awkward
from tests.builders import cards, node, pod

_NODES = 40
_LAPS = 3
_WAIT_SECONDS = 90.0


class Case:
    def __init__(self, box: Sandbox) -> None:
        self._box, self._client = box, box.client
        self._numbers = itertools.count()

    async def fill(self) -> None:
        chance = random.Random(0)
        await each_of(
            self._create(
                pod(
                    f"used-{number}-{card}",
                    f"{chance.randrange(300, 1200)}Mi",
                    options={"cards": str(card)},
                    nodeName=f"gpu-{number}",
                )
            )
            for number in range(_NODES)
            for card in range(8)
        )
        await self._until_quiet()

    async def alone(self) -> list[float]:
        return [await self._plain() for _ in range(_LAPS)]

    async def huge_cpu(self) -> list[float]:
        await self._create(awkward.huge_cpu("huge", "gpu-0"))
        await asyncio.sleep(1)
        return await self.alone()

    async def hard_to_pack(self) -> list[float]:
        times_s = []
        for number in range(_LAPS):
            await self._create(awkward.hard_to_pack(f"hard-{number}"))
            times_s.append(await self._plain())
            await self._delete(f"hard-{number}")
        return times_s

    async def full_annotations(self) -> list[float]:
        """Timed from the start of a new leader."""
        await self._create(pod("full", "99Gi"))
        await self._until_quiet()
        notes = (await self._client.get(f"{PODS}/full", Pod)).metadata.annotations
        patch = {"metadata": {"annotations": awkward.padding_for(notes)}}
        await self._client.patch(f"{PODS}/full", patch)
        await (replica := self._box.installation.scheduler).stop(signal.SIGTERM)
        _, time_s = await asyncio.gather(replica.start(), self._plain())
        return [time_s]

    async def many_containers(self) -> list[float]:
        await self._create(awkward.many_containers("many", "1Gi"))
        return await self.alone()

    async def _plain(self) -> float:
        name, started_s = f"plain-{next(self._numbers)}", time.perf_counter()
        while time.perf_counter() - started_s < _WAIT_SECONDS:
            try:
                if (found := await self._client.find(f"{PODS}/{name}", Pod)) is None:
                    await self._create(pod(name, "1Gi"))
                elif found.spec.node_name:
                    return time.perf_counter() - started_s
            except KubeError:
                await asyncio.sleep(0.1)
            await asyncio.sleep(0.02)
        raise TimeoutError

    async def _until_quiet(self) -> None:
        """Until the extender has had no call for two seconds."""
        before, status = None, self._box.installation.scheduler.status
        while True:
            lines = (await status.call("GET", "/metrics")).splitlines()
            calls = [line for line in lines if line.startswith(b"gpudeck") and b"_count" in line]
            if calls == before:
                return
            before = calls
            await asyncio.sleep(2)

    async def _create(self, manifest: dict[str, Any]) -> None:
        await self._client.create(PODS, manifest)

    async def _delete(self, name: str) -> None:
        await self._client.call("DELETE", f"{PODS}/{name}", {"gracePeriodSeconds": 0})


async def measure(name: str, folder: Path) -> str:
    cluster = parse_cluster({"nodes": [node("gpu", cards(count=8), count=_NODES)]})
    async with sandbox(cluster, folder, runs_pods=False, check_period_s=3600) as box:
        await (case := Case(box)).fill()
        alone_s = statistics.median(await case.alone())
        try:
            times_s = await getattr(case, name.replace("-", "_"))()
        except TimeoutError:
            return f"{name}: not bound in {_WAIT_SECONDS:.0f} s, against {alone_s:.2f} s alone"
        pid = box.installation.scheduler.process.pid
        return (
            f"{name}: bound in {', '.join(f'{time_s:.2f}' for time_s in times_s)} s, against "
            f"{alone_s:.2f} s alone; the scheduler took {peak_mib(pid)} MiB at most"
        )


def main() -> None:
    cases = ["huge-cpu", "hard-to-pack", "full-annotations", "many-containers"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    flags = parser.parse_args()
    logging.disable(logging.WARNING)
    for name in flags.cases:
        with tempfile.TemporaryDirectory() as folder:
            print(uvloop.run(measure(name, Path(folder))), flush=True)


if __name__ == "__main__":
    main()
