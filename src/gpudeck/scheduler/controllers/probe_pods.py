"""The probe pod's manifest, and what its status proves."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

import msgspec

from gpudeck.dialects import native
from gpudeck.kube.objects import Metadata, Pod
from gpudeck.model.probes import PROBE_LABEL, PROBE_SHARE_MIB, Trial, Verdict

QUERY = {"labelSelector": PROBE_LABEL}
# The probe reports a hang by itself sooner, unless it is stuck inside the driver or never starts.
TIMEOUT_SECONDS = 120
# The chart makes a ServiceAccount and a PriorityClass of this name.
_NAME = "gpudeck-probe"
# The webhook refuses any annotation under gpudeck.io/ that is no option of a request.
_TRIAL_ANNOTATION = "probe.gpudeck.io/trial"
_MOST_FAILURE_CHARACTERS = 300
# The probe ends with this status when it has found a fault.
_FAULT_STATUS = 1


def manifest(node: Metadata, trial: Trial, uuids: Sequence[str], image: str) -> dict[str, Any]:
    """The pod asks for a share of one of these cards just as a tenant would."""
    container = {
        "name": "probe",
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "command": ["gpudeck-probe", trial.tier],
        "env": [{"name": "NVIDIA_DRIVER_CAPABILITIES", "value": "compute,utility"}],
        # The probe requests no CPU or memory, so that it keeps no CPU pod off the node.
        "resources": {
            "requests": {"cpu": "0", "memory": "0"},
            "limits": {"cpu": "2", "memory": "2Gi", native.MEMORY: f"{PROBE_SHARE_MIB}Mi"},
        },
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }
    on_node = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node.name]}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [on_node]}}
    # `kubectl drain` stops at a pod that has no controller.
    owner = {"apiVersion": "v1", "kind": "Node", "name": node.name, "uid": node.uid}
    return {
        "metadata": {
            "generateName": f"{_NAME}-",
            "labels": {PROBE_LABEL: trial.tier},
            "annotations": {
                "gpudeck.io/cards": ",".join(uuids),
                _TRIAL_ANNOTATION: msgspec.json.encode(trial).decode(),
            },
            "ownerReferences": [owner | {"controller": True}],
        },
        "spec": {
            "containers": [container],
            "affinity": {"nodeAffinity": required},
            "tolerations": [{"operator": "Exists"}],
            "priorityClassName": _NAME,
            "serviceAccountName": _NAME,
            "automountServiceAccountToken": False,
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 0,
            "securityContext": {
                "runAsNonRoot": True,
                "runAsUser": 65532,
                "seccompProfile": {"type": "RuntimeDefault"},
            },
        },
    }


def node_of(probe: Pod) -> str:
    return probe.controller.name if probe.controller else ""


def trial_of(probe: Pod) -> Trial | None:
    try:
        return msgspec.json.decode(probe.metadata.annotations[_TRIAL_ANNOTATION], type=Trial)
    except (KeyError, msgspec.DecodeError):
        return None


def verdict_of(probe: Pod, trial: Trial, now: datetime) -> Verdict | None:
    """Returns None while the probe may yet pass."""
    if probe.status.phase == "Succeeded":
        return Verdict(trial)
    states = [status.state for status in probe.container_statuses]
    end = next((state.terminated for state in states if state.terminated), None)
    if probe.start_error:
        return not_run(trial, probe.start_error)
    if end and end.exit_code == _FAULT_STATUS:
        return Verdict(trial, _in_one_line(end.message or "it gave no reason"))
    if probe.is_finished:
        return not_run(trial, probe.status.message or "it was stopped from outside")
    if (now - probe.metadata.created).total_seconds() < TIMEOUT_SECONDS:
        return None
    if probe.status.phase == "Running":
        return Verdict(trial, f"it hung for {TIMEOUT_SECONDS} s")
    waits = (state.waiting.message or state.waiting.reason for state in states if state.waiting)
    cause = next(waits, "its kubelet says nothing" if probe.spec.node_name else "it was not placed")
    return not_run(trial, f"it did not start within {TIMEOUT_SECONDS} s: {cause}")


def not_run(trial: Trial, why: str) -> Verdict:
    return Verdict(trial, _in_one_line(why), retry=True)


def _in_one_line(text: str) -> str:
    return " ".join(text.split())[:_MOST_FAILURE_CHARACTERS].removesuffix(".")
