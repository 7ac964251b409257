"""A snapshot as a cluster file, from which `plan` comes to the same answers."""

import msgspec

from gpudeck.kube.apply import Json
from gpudeck.kube.objects import Node
from gpudeck.model.adoptions import ADOPTIONS_ANNOTATION
from gpudeck.model.cards import Card
from gpudeck.model.errors import InputError
from gpudeck.model.expectations import EXPECTED_ANNOTATION
from gpudeck.model.settings import Settings
from gpudeck.placement.ledger import Host
from gpudeck.snapshots.file_objects import written_objects
from gpudeck.snapshots.snapshot import Snapshot


def cluster_file(now: Snapshot) -> Json:
    if now.teams is None:
        raise InputError("you may not list the teams and namespaces, so the file would lack them")
    usual, hosts = Settings().to_mapping(), now.state.ledger.hosts
    written = {
        "settings": {
            key: each
            for key, each in now.settings.to_mapping().items()
            # A file with slices has other dialects by default.
            if each != usual[key] or key == "dialects"
        },
        "podGroupSystems": list(now.pod_groups),
        "keptRoom": msgspec.to_builtins(now.kept),
    }
    nodes = [_node(each, hosts[each.metadata.name]) for each in now.nodes]
    return {"v": 1, **_set(written), "nodes": nodes, "objects": list(written_objects(now))}


def _node(node: Node, host: Host) -> Json:
    annotations, allocatable = node.metadata.annotations, node.status.allocatable
    # A file's node has some of each, and a node that cannot be read has none.
    sizes = {"cpu": f"{max(1, host.cpu_milli)}m", "memory": f"{max(1, host.memory_mib)}Mi"}
    written = {
        "labels": {"kubernetes.io/hostname": host.name[:63].rstrip("-.")} | node.metadata.labels,
        "taints": [_set(msgspec.to_builtins(each)) for each in node.spec.taints],
        "unschedulable": node.spec.unschedulable,
        "closed": host.closed and host.closed._asdict(),
        "resources": {name: each for name, each in allocatable.items() if "/" in name},
        "annotations": {
            key: annotations[key]
            for key in (ADOPTIONS_ANNOTATION, EXPECTED_ANNOTATION)
            if key in annotations
        },
        "cards": list(map(_card, host.cards)),
        "excesses": list(msgspec.to_builtins(host.excesses)),
    }
    return {"name": host.name, **sizes, "pods": host.pods, **_set(written)}


def _card(card: Card) -> Json:
    groups = {"linkGroup": card.link_group, "numaNode": card.numa_node}
    written = {
        "model": card.model or "unknown",
        "memory": f"{max(1, card.memory_mib)}Mi",
        "reserved": card.reserved_mib and f"{card.reserved_mib}Mi",
        "foreign": card.foreign_mib and f"{card.foreign_mib}Mi",
        "fault": " ".join(card.fault.split()),
        "slice": card.profile
        and {
            "profile": card.profile,
            "parent": card.parent,
            "parentMemory": f"{card.parent_mib}Mi",
        },
    }
    known = {key: each for key, each in groups.items() if each is not None}
    return {"uuid": card.uuid, "index": card.index, **_set(written), **known}


def _set(written: Json) -> Json:
    return {key: each for key, each in written.items() if each}
