"""Runs the examples of `gpudeck demo` in a sandbox."""

import asyncio
from pathlib import Path
from typing import Any

from gpudeck.cluster.snapshot import Snapshot, of_live_cluster
from gpudeck.cluster.state import AGENT_IS_SILENT
from gpudeck.kube.apply import apply, collection_of
from gpudeck.kube.client import Client
from gpudeck.kube.fit_errors import nodes_by_message
from gpudeck.kube.objects import Pod
from gpudeck.kube.paths import PODS, path_to
from gpudeck.kube.watching import list_all
from gpudeck.model.clusters import Cluster
from gpudeck.operations.documents import read_documents
from gpudeck.placement.reasons import NO_CARDS
from gpudeck.sandbox.errors import SandboxError
from gpudeck.sandbox.running import Sandbox

EXAMPLES = Path(__file__).parent / "examples"
_PODS = path_to(PODS, "default")
_WAIT_SECONDS = 60


async def run_example(box: Sandbox, folder: Path, cluster: Cluster) -> Snapshot:
    """The cluster once the example's pods have settled. The sandbox is left empty again."""
    await box.installation.change_settings(cluster.settings)
    await asyncio.gather(*map(box.nodes.add, cluster.nodes))
    manifests = [document.content for document in read_documents(str(folder / "pods.yaml"))]
    await _submit(box.client, manifests)
    now = await of_live_cluster(box.client)
    await _clear(box.client, manifests)
    await asyncio.gather(*(box.nodes.remove(node.name) for node in cluster.nodes))
    return now


def introduction(manifest: Path) -> tuple[str, str]:
    """An example opens with a comment: a title, and then its story."""
    title, *story = (
        line[1:].strip() for line in manifest.read_text().splitlines() if line.startswith("#")
    )
    return title, " ".join(story)


async def _submit(client: Client, manifests: list[dict[str, Any]]) -> None:
    """One at a time: each pod runs, or has been told why not, before the next is created."""
    for count, manifest in enumerate(manifests, 1):
        manifest["metadata"]["namespace"] = "default"
        await apply(client, manifest)
        await _until_settled(client, count)


async def _clear(client: Client, manifests: list[dict[str, Any]]) -> None:
    for manifest in manifests:
        await client.call("DELETE", f"{collection_of(manifest)}/{manifest['metadata']['name']}")
    await _until_settled(client, 0)


async def _until_settled(client: Client, count: int) -> None:
    for _ in range(_WAIT_SECONDS * 10):
        pods = await list_all(client, _PODS, Pod)
        if len(pods) == count and all(map(_is_settled, pods)):
            return
        await asyncio.sleep(0.1)
    raise SandboxError(f"the pods did not settle in {_WAIT_SECONDS} s")


def _is_settled(pod: Pod) -> bool:
    reasons = nodes_by_message(pod.why_unscheduled)
    # The scheduler may be asked before it has heard of the new node.
    is_early = NO_CARDS.message in reasons or AGENT_IS_SILENT.message in reasons
    return pod.status.phase == "Running" or (bool(reasons) and not is_early)
