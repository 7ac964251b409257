"""`gpudeck demo`."""

import tempfile
from pathlib import Path

from rich.text import Text

from gpudeck.cli import output
from gpudeck.cli.status import show_report
from gpudeck.delivery.variables import value_annotation
from gpudeck.kube.objects import Pod
from gpudeck.model.clusters import Cluster
from gpudeck.operations.documents import read_cluster
from gpudeck.operations.status import status_of
from gpudeck.sandbox import running
from gpudeck.sandbox.demo import EXAMPLES, introduction, run_example
from gpudeck.serving.loops import run_until_signalled


def demo() -> None:
    """Start a sandbox, submit example pods, show where they went, and stop."""
    with tempfile.TemporaryDirectory(prefix="gpudeck-demo-") as directory:
        if run_until_signalled(_run(Path(directory))):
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
            title, story = introduction(path / "pods.yaml")
            output.show(Text(), Text(f"{number}. {title}", "bold"), Text(story), Text())
            is_first = True
            async for now in run_example(box, path, cluster):
                if not is_first:
                    output.show(Text(), Text("And then:"), Text())
                show_report(status_of(now))
                _show_variables(now.pods)
                is_first = False
    output.show(
        Text(), Text(f"To try your own pods: gpudeck sandbox {path / 'cluster.yaml'} --dir DIR")
    )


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
