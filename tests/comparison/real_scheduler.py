"""Asks a real kube-scheduler which nodes pass its filters, through an extender that takes none."""

import asyncio
import copy
import json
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
        configuration = {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "leaderElection": {"leaderElect": False},
            "clientConnection": {"kubeconfig": str(plane.kubeconfig), "qps": 1000, "burst": 1000},
            "percentageOfNodesToScore": 100,
            "extenders": [extender | {"nodeCacheCapable": True}],
        }
        path = plane.home / "recorded-scheduler.json"
        path.write_text(json.dumps(configuration))
        self.process = plane.process("kube-scheduler", f"--config={path}", "--secure-port=0")

    async def filter(self, request):
        call = await request.json()
        self._reached[call["Pod"]["metadata"]["name"]] = set(call["NodeNames"])
        refused = dict.fromkeys(call["NodeNames"], REFUSAL)
        return web.json_response({"NodeNames": [], "FailedAndUnresolvableNodes": refused})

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
