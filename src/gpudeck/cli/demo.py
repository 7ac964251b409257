"""`gpudeck demo`."""

import asyncio
import tempfile
from pathlib import Path
from typing import Any

from rich.text import Text

from gpudeck.cli import output
from gpudeck.cli.status import show_report
from gpudeck.cluster import snapshot
from gpudeck.cluster.state import AGENT_IS_SILENT
from gpudeck.delivery.variables import value_annotation
from gpudeck.kube.apply import apply, collection_of
from gpudeck.kube.client import Client
from gpudeck.kube.objects import Pod
from gpudeck.kube.watching import list_all
from gpudeck.model.clusters import Cluster
from gpudeck.operations.documents import read_cluster, read_documents
from gpudeck.operations.status import report_of
from gpudeck.placement.reasons import NO_CARDS
from gpudeck.sandbox import running
from gpudeck.sandbox.errors import SandboxError
from gpudeck.serving import http as serving

EXAMPLES = Path(__file__).parents[1] / "sandbox" / "examples"
_PODS = "/api/v1/namespaces/default/pods"
_WAIT_SECONDS = 60


def demo() -> None:
    """Start a sandbox, submit example pods, show where they went, and stop."""
    with tempfile.TemporaryDirectory(prefix="gpudeck-demo-") as directory:
        if serving.run_until_signalled(_run(Path(directory))):
            raise KeyboardInterrupt


async def _run(directory: Path) -> None:
    examples = {
        path: read_cluster(str(path / "cluster.yaml")) for path in sorted(EXAMPLES.iterdir())
    }
    output.show(
        Text("Starting etcd, kube-apiserver, kube-controller-manager, kube-scheduler and gpudeck.")
    )
    async with running.sandbox(
        Cluster((), next(iter(examples.values())).settings), directory
    ) as box:
        for number, (path, cluster) in enumerate(examples.items(), 1):
            title, story = _introduction(path / "pods.yaml")
            output.show(Text(), Text(f"{number}. {title}", "bold"), Text(story), Text())
            await box.installation.change_settings(cluster.settings)
            await asyncio.gather(*map(box.nodes.add, cluster.nodes))
            manifests = [document.content for document in read_documents(str(path / "pods.yaml"))]
            await _submit(box.client, manifests)
            now = await snapshot.of_live_cluster(box.client)
            show_report(report_of(now))
            _show_variables(now.pods)
            await _clear(box.client, manifests)
            await asyncio.gather(*(box.nodes.remove(node.name) for node in cluster.nodes))
    output.show(
        Text(), Text(f"To try your own pods: gpudeck sandbox {path / 'cluster.yaml'} --dir DIR")
    )


def _introduction(manifest: Path) -> tuple[str, str]:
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
    why = pod.why_unscheduled
    # The scheduler may be asked before it has heard of the new node.
    is_early = NO_CARDS in why or AGENT_IS_SILENT in why
    return pod.status.phase == "Running" or ("nodes are available" in why and not is_early)


def _show_variables(pods: list[Pod]) -> None:
    """As a kubelet would fill them in, for the pods that the example marks."""
    for pod in pods:
        if "demo-shows-variables" in pod.metadata.labels:
            container = pod.spec.containers[0]
            output.show(Text(), Text(f"Inside {pod.metadata.name}:"))
            for variable in container.env:
                value = pod.metadata.annotations.get(
                    value_annotation(container.name, variable.name)
                )
                output.show(output.plain(f"  {variable.name}={value or variable.value}"))
