"""How to move a cluster from another system to gpudeck, as `migrate -o json` prints it."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import msgspec

from gpudeck.cluster.snapshot import Snapshot, of_live_cluster
from gpudeck.delivery.interface import delivery_of
from gpudeck.dialects import systems, volcano
from gpudeck.dialects.rivals import names_any_card
from gpudeck.dialects.systems import CONFIG_MAP_NAMES, System
from gpudeck.kube.client import Client
from gpudeck.kube.objects import ConfigMap, Object, Quota
from gpudeck.kube.paths import CONFIG_MAPS, DAEMON_SETS, QUOTAS
from gpudeck.kube.watching import list_all, pages
from gpudeck.model.grants import GRANT_ANNOTATION
from gpudeck.model.settings import NODE_TAINT, Settings

NODE_LABEL = "gpudeck.io/enabled"
NAMESPACE_LABEL = "gpudeck.io/enabled"


class Found(msgspec.Struct, rename="camel"):
    system: str
    nodes: list[str]
    pods: int
    pods_on_unknown_cards: list[str]


class Migration(msgspec.Struct, rename="camel"):
    found: list[Found]
    units: list[str]
    values: dict[str, Any]
    quotas: dict[str, dict[str, str]]
    """By namespace/name, the keys to add."""
    steps: list[str]
    way_back: list[str]
    drain_before_going_back: list[str]
    not_replaced: list[str]
    blocks_env_delivery: list[str]


class _DaemonSet(Object):
    spec: dict[str, Any] = msgspec.field(default_factory=dict)


async def _configuration(client: Client) -> list[str]:
    texts = []
    for daemon_set in await list_all(client, DAEMON_SETS, _DaemonSet):
        for each in daemon_set.spec["template"]["spec"]["containers"]:
            variables = (
                f"{variable['name']}={variable.get('value', '')}"
                for variable in each.get("env", [])
            )
            texts.append(" ".join([*each.get("command", []), *each.get("args", []), *variables]))
    async for page in pages(client, CONFIG_MAPS, ConfigMap):
        for config_map in page.items:
            if CONFIG_MAP_NAMES.search(config_map.metadata.name):
                texts += config_map.data.values()
    return texts


async def live_migration(client: Client) -> Migration:
    now, quotas = await of_live_cluster(client), await list_all(client, QUOTAS, Quota)
    return plan_migration(now, quotas, await _configuration(client))


def plan_migration(
    now: Snapshot, quotas: Sequence[Quota], configuration: Sequence[str]
) -> Migration:
    """`configuration` is the older plugins' flags, variables and ConfigMaps, as text."""
    by_node = {
        node.metadata.name: systems.systems_of(node.status.capacity, node.metadata.annotations)
        for node in now.nodes
    }
    present = [
        system for system in systems.SYSTEMS if any(system in each for each in by_node.values())
    ]
    pods = [pod for pod in now.pods if pod.spec.node_name and names_any_card(pod.containers)]
    ours = [pod for pod in pods if GRANT_ANNOTATION in pod.metadata.annotations]
    theirs = [pod for pod in pods if GRANT_ANNOTATION not in pod.metadata.annotations]
    found = []
    for system in present:
        nodes = {name for name, each in by_node.items() if system in each}
        own = [pod for pod in theirs if pod.spec.node_name in nodes]
        found.append(
            Found(
                system.title,
                sorted(nodes),
                len(own),
                [pod.full_name for pod in own if now.why_unknown(pod)],
            )
        )
    inferred, units = _units(now, present, configuration)
    values = {
        "delivery": "device-plugin",
        "dialects": ["native", *(system.dialect for system in present)],
        **inferred,
        "nodeSelector": {NODE_LABEL: "true"},
        "namespaceSelector": {"matchLabels": {NAMESPACE_LABEL: "true"}},
    }
    if classes := Counter(
        pod.spec.runtime_class_name for pod in theirs if pod.spec.runtime_class_name
    ):
        values["runtimeClassName"] = classes.most_common(1)[0][0]
    settings = Settings.from_mapping(values)
    converted = {
        quota.full_name: systems.converted_quota(quota.spec.hard, settings) for quota in quotas
    }
    unseen = [
        pod
        for pod in ours
        if not systems.is_counted_after_hand_back(
            [each.limits for each in pod.containers], by_node.get(pod.spec.node_name, ())
        )
    ]
    holders = pods if delivery_of(now.settings).HAS_KUBELET_PLUGIN else theirs
    listed = [name for name, each in by_node.items() if each]
    return Migration(
        found=found,
        units=units,
        values=values,
        quotas={name: added for name, added in converted.items() if added},
        steps=_steps(present),
        way_back=_WAY_BACK,
        drain_before_going_back=[
            pod.full_name for pod in (*unseen, *filter(now.is_corrected, theirs))
        ],
        not_replaced=_not_replaced(now, present),
        blocks_env_delivery=[
            *(f"pod {pod.full_name} holds a plugin's devices" for pod in holders),
            *(f"node {name} lists a plugin's capacity" for name in listed),
        ],
    )


def _units(
    now: Snapshot, present: Sequence[System], configuration: Sequence[str]
) -> tuple[dict[str, Any], list[str]]:
    dialects = {system.dialect for system in present}
    volcano_factors, hami_factors = systems.configured_factors(configuration)
    from_sizes = {
        systems.volcano_factor(node.status.capacity, node.metadata.labels) for node in now.nodes
    }
    evidence: list[tuple[str, set[str], set[Any], str]] = [
        (
            "gpushareUnit",
            {"gpushare"},
            {systems.gpushare_unit(node.status.capacity) for node in now.nodes},
            "the nodes' capacity",
        ),
        (
            "volcanoMemoryFactor",
            {"volcano", "vgpu"},
            volcano_factors or from_sizes,
            "the plugin's configuration" if volcano_factors else "the cards' sizes",
        ),
        ("hamiMemoryFactor", {"hami"}, hami_factors, "HAMi's ConfigMap"),
    ]
    values, notes = {}, []
    for setting, users, seen, source in evidence:
        if dialects & users:
            seen = {each for each in seen if each and (isinstance(each, str) or each <= 1024)}
            if len(seen) == 1:
                values[setting] = seen.pop()
                notes.append(f"{setting} is {values[setting]}, by {source}.")
            elif seen:
                notes.append(
                    f"{setting} differs between nodes ({', '.join(map(str, sorted(seen)))}). "
                    "gpudeck has one, so move one group only."
                )
            else:
                notes.append(f"Nothing shows {setting}, so it is left at its default. Check that.")
    return values, notes


def _steps(present: Sequence[System]) -> list[str]:
    locks = " ".join(f"{system.node_lock}-" for system in present if system.node_lock)
    return [
        "Install the chart with the values above. It takes no node and no namespace yet.",
        f"Keep the old system off a node: kubectl taint node NODE {NODE_TAINT}:NoSchedule",
        "Stop the old plugin on that node, by its DaemonSet's label. Leave its files."
        + (f" Clear its lock: kubectl annotate node NODE {locks}" if locks else ""),
        f"Have gpudeck adopt the node: kubectl label node NODE {NODE_LABEL}=true",
        f"Move a namespace, quota first: kubectl label namespace NAME {NAMESPACE_LABEL}=true",
        "Run gpudeck doctor, and repeat for the other nodes and namespaces.",
        "Remove the old scheduler or extender and its webhook, and then the taints.",
    ]


_WAY_BACK = [
    f"Send new pods to the old system again: kubectl label namespace NAME {NAMESPACE_LABEL}-",
    "Run gpudeck migrate again, and delete the pods that it lists for draining.",
    f"Stop gpudeck's agent on the node: kubectl label node NODE {NODE_LABEL}-",
    f"Start the old plugin there, and lift the taint: kubectl taint node NODE {NODE_TAINT}-",
]


def _not_replaced(now: Snapshot, present: Sequence[System]) -> list[str]:
    where: defaultdict[str, list[str]] = defaultdict(list)
    for node in now.nodes:
        for feature in systems.unreplaced_on(node.status.capacity, node.metadata.labels):
            where[feature].append(node.metadata.name)
    for pod in now.pods:
        if names_any_card(pod.containers) and volcano.keeps(pod.metadata.annotations, Settings()):
            where["Volcano's gangs and queues, whose pods stay with Volcano"].append(pod.full_name)
    if capped := [system.title for system in present if not system.counts_our_pods]:
        where["The cap on cores, and that on memory unless enforcement=limiter is set"] = capped
    return [
        f"{feature}: {', '.join(names[:5])}{' and more' * (len(names) > 5)}"
        for feature, names in where.items()
    ]
