"""`gpudeck sandbox`."""

import asyncio
import shlex
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from gpudeck.model.clusters import Cluster
from gpudeck.model.wording import counted
from gpudeck.sandbox import running
from gpudeck.sandbox.pod_groups import install_pod_groups
from gpudeck.serving.loops import run_until_signalled
from gpudeck.workloads.documents import read_cluster


def sandbox(file: str, /, *, directory: Annotated[Path, Parameter(name="--dir")]) -> None:
    """Run a real control plane with gpudeck and simulated nodes, until interrupted.

    Args:
        file: The cluster file that describes the nodes.
        directory: Where the kubeconfig, kubectl and the logs go.
    """
    run_until_signalled(_serve(read_cluster(file), directory.absolute()))


async def _serve(cluster: Cluster, directory: Path) -> None:
    async with running.sandbox(cluster, directory) as box:
        await install_pod_groups(box.client)
        nodes = counted(len(cluster.nodes), "node")
        cards = counted(sum(len(node.cards) for node in cluster.nodes), "card")
        kubeconfig, programs = (
            shlex.quote(str(directory / name)) for name in ("kubeconfig", "bin")
        )
        scaling = ", and an autoscaler" * bool(cluster.settings.shapes)
        print(f"ready: {nodes} with {cards}{scaling}. Ctrl-C stops it. In another terminal:")
        print(f'  export KUBECONFIG={kubeconfig} PATH={programs}:"$PATH"', flush=True)
        await asyncio.Event().wait()
