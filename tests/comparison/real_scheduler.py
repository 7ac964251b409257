"""Asks a real kube-scheduler which nodes pass its filters, and how it scores them.

Its extender lets no pod be bound.
"""

import asyncio
import copy
import json
import re
from collections import defaultdict
from contextlib import asynccontextmanager
from typing import NamedTuple

from aiohttp import web

from gpudeck.kube.apply import apply, collection_of
from gpudeck.kube.client import Client
from gpudeck.sandbox import binaries
from gpudeck.sandbox.controlplane import ControlPlane, answers
from gpudeck.sandbox.processes import free_ports
from tests.comparison.samples import NAMESPACES, Sample

REFUSAL = "reached the extender"
# No controller runs, so nothing would create an account or lift a finalizer. Without the last
# plugin, a pod can state its overhead itself.
_ADMISSION = "--disable-admission-plugins=ServiceAccount,StorageObjectInUseProtection,RuntimeClass"
_SCORING = "scoring"
_OTHER_SCORE_PLUGINS = ("NodeResourcesFit", "NodeResourcesBalancedAllocation", "ImageLocality")
_LOGGED_TOTAL = re.compile(r'final score for pod".* pod="\w+/(\S+)" node="(\S+)" score=(\d+)')
_ON_DEMAND = {
    "apiVersion": "storage.k8s.io/v1",
    "kind": "StorageClass",
    "metadata": {"name": "on-demand"},
    "provisioner": "files.example.com",
    "volumeBindingMode": "WaitForFirstConsumer",
}


class Verdict(NamedTuple):
    nodes: set
    """The nodes that reached the extender."""
    message: str


class RealScheduler:
    def __init__(self, plane, client, release, extender_port):
        self.release = tuple(int(part) for part in release.split(".")[:2])
        self._client = client
        self._reached = {}
        extender = {"urlPrefix": f"http://127.0.0.1:{extender_port}", "filterVerb": "filter"}
        disabled = [{"name": name} for name in _OTHER_SCORE_PLUGINS]
        configuration = {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "leaderElection": {"leaderElect": False},
            "clientConnection": {"kubeconfig": str(plane.kubeconfig), "qps": 1000, "burst": 1000},
            "percentageOfNodesToScore": 100,
            "extenders": [extender | {"bindVerb": "bind", "nodeCacheCapable": True}],
            # Each probe is tried once.
            "podInitialBackoffSeconds": 3600,
            "podMaxBackoffSeconds": 3600,
            "profiles": [
                {"schedulerName": "default-scheduler"},
                {"schedulerName": _SCORING, "plugins": {"score": {"disabled": disabled}}},
            ],
        }
        path = plane.home / "recorded-scheduler.json"
        path.write_text(json.dumps(configuration))
        # At this level, kube-scheduler logs the total score of each node.
        flags = f"--config={path}", "--secure-port=0", "--vmodule=schedule_one=10"
        self.process = plane.process("kube-scheduler", *flags)

    async def filter(self, request):
        call = await request.json()
        if call["Pod"]["spec"]["schedulerName"] == _SCORING:
            return web.json_response({"NodeNames": call["NodeNames"]})
        self._reached[call["Pod"]["metadata"]["name"]] = set(call["NodeNames"])
        refused = dict.fromkeys(call["NodeNames"], REFUSAL)
        return web.json_response({"NodeNames": [], "FailedAndUnresolvableNodes": refused})

    async def bind(self, request):
        return web.json_response({"Error": REFUSAL})

    async def score(self, sample):
        """Returns the stored sample, and for each probe that had a choice, each node's total."""
        *cluster, probes = sample
        stored = Sample(*[await asyncio.gather(*map(self._store, part)) for part in cluster], [])
        self.process.log.write_text("")
        self.process.start()
        # A probe counts on its node until its Binding has failed, so the next one waits for that.
        for probe in probes:
            stored.probes.append(await self._try_alone(probe))
        await self.process.stop()
        await self._clear(sample)
        totals = defaultdict(dict)
        for pod, node, total in _LOGGED_TOTAL.findall(self.process.log.read_text()):
            totals[pod][node] = int(total)
        return stored, totals

    async def _try_alone(self, probe):
        stored = await self._store(probe | {"spec": probe["spec"] | {"schedulerName": _SCORING}})
        path = f"{collection_of(probe)}/{probe['metadata']['name']}"

        async def is_tried():
            await asyncio.sleep(0.015)
            return "conditions" in json.loads(await self._client.call("GET", path))["status"]

        await self.process.until(is_tried)
        await self._client.call("DELETE", path)
        return stored

    async def judge(self, sample):
        """Returns the sample as the API server stored it, and a verdict for each probe's name."""
        stored = Sample(*[await asyncio.gather(*map(self._store, part)) for part in sample])
        self._reached.clear()
        # A scheduler that starts now has seen every object before it tries the first probe.
        self.process.start()
        messages = {}

        async def has_tried_all():
            await asyncio.sleep(0.3)
            listed = await self._client.call(
                "GET", "/api/v1/pods", query={"fieldSelector": "spec.nodeName="}
            )
            for pod in json.loads(listed)["items"]:
                for condition in pod["status"].get("conditions", []):
                    messages[pod["metadata"]["name"]] = condition["message"]
            return len(messages) == len(sample.probes)

        await self.process.until(has_tried_all)
        await self.process.stop()
        await self._clear(sample)
        reached = self._reached
        return stored, {
            name: Verdict(reached.get(name, set()), messages[name]) for name in messages
        }

    async def _store(self, manifest):
        path = f"{collection_of(manifest)}/{manifest['metadata']['name']}"
        if manifest["kind"] == "Namespace":
            return json.loads(await self._client.call("GET", path))
        written = copy.deepcopy(manifest)
        is_leaving = written["metadata"].pop("deletionTimestamp", None)
        stored = await self._client.create(collection_of(written), written)
        if "status" in written and written["kind"] != "Node":
            stored = await self._client.patch(f"{path}/status", {"status": written["status"]})
        if is_leaving:
            # The node has no kubelet, so the pod stays.
            stored = await self._client.call("DELETE", path, {"gracePeriodSeconds": 3600})
        return json.loads(stored)

    async def _clear(self, sample):
        manifests = [manifest for part in sample for manifest in part]
        paths = {collection_of(made) for made in manifests if made["kind"] != "Namespace"}
        now = {"gracePeriodSeconds": 0}
        await asyncio.gather(
            *(self._client.call("DELETE", path, now, timeout_s=120) for path in paths)
        )


@asynccontextmanager
async def real_scheduler(home):
    """Runs etcd and the API server of the chosen release, with no controller and no kubelet."""
    release = binaries.chosen_release()
    plane = ControlPlane(await binaries.control_plane(release), home, api_flags=[_ADMISSION])
    (port,) = free_ports(1)
    async with Client(plane.admin) as client:
        scheduler = RealScheduler(plane, client, release, port)
        application = web.Application()
        application.router.add_post("/filter", scheduler.filter)
        application.router.add_post("/bind", scheduler.bind)
        runner = web.AppRunner(application, access_log=None)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", port).start()
            plane.etcd.start()
            plane.api_server.start()
            await plane.api_server.until(lambda: answers(client, "/readyz"))
            for manifest in (_ON_DEMAND, *NAMESPACES):
                await apply(client, manifest)
            yield scheduler
        finally:
            await scheduler.process.stop()
            await plane.stop()
            await runner.cleanup()
