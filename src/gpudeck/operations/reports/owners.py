"""The workload that a pod belongs to, as a person would name it."""

from gpudeck.kube.objects import Pod


def workload_name(pod: Pod) -> str | None:
    """As kubectl takes it: `deployment/web`. None for a pod that has no controller."""
    if (owner := pod.controller) is None:
        return None
    name = owner.name.removesuffix(f"-{pod.metadata.labels.get('pod-template-hash')}")
    is_deployments = owner.kind == "ReplicaSet" and name != owner.name
    return f"deployment/{name}" if is_deployments else f"{owner.kind.lower()}/{owner.name}"
