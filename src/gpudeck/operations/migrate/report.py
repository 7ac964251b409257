"""How to move a cluster from another system to gpudeck, as `migrate -o json` prints it."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from gpudeck.delivery.interface import delivery_of
from gpudeck.dialects import hami, native, systems, volcano
from gpudeck.dialects.advice import find_key
from gpudeck.dialects.old_config import CONFIG_MAP_NAMES, ConfigSource, OldConfig, read_old_config
from gpudeck.dialects.parse import asks_only_for_nvidia_gpu
from gpudeck.dialects.rivals import cordoned_cards, names_any_card
from gpudeck.dialects.systems import System
from gpudeck.kube.client import Client
from gpudeck.kube.objects import ConfigMap, Pod
from gpudeck.kube.paths import CONFIG_MAPS, DAEMON_SETS, DEPLOYMENTS, QUOTAS
from gpudeck.kube.quotas import Quota
from gpudeck.kube.watching import list_all, pages
from gpudeck.model.cards import CORDON_ANNOTATION
from gpudeck.model.grants import GRANT_ANNOTATION
from gpudeck.model.settings import NODE_TAINT, Settings
from gpudeck.model.wording import listed
from gpudeck.operations.migrate.quota_teams import teams_for
from gpudeck.snapshots.listing import if_allowed, of_live_cluster
from gpudeck.snapshots.snapshot import Snapshot
from gpudeck.workloads.controllers import Controller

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
    carried_over: list[str]
    lost: list[str]
    """The old configuration, and the keys of pods and nodes, that gpudeck will not act on."""
    cordons: list[str]
    """Commands that keep excluded cards out of use. They go before the node is adopted."""
    teams: list[dict[str, Any]]
    """The Teams that hold each namespace to its quota in every dialect."""


async def live_migration(client: Client) -> Migration:
    now, quotas = await of_live_cluster(client), await list_all(client, QUOTAS, Quota)
    deployments = await if_allowed(list_all(client, DEPLOYMENTS, Controller))
    workloads = [*await list_all(client, DAEMON_SETS, Controller), *(deployments or ())]
    sources = [source for each in workloads for source in _flags_of(each)]
    async for page in pages(client, CONFIG_MAPS, ConfigMap):
        for each in (each for each in page.items if CONFIG_MAP_NAMES.search(each.metadata.name)):
            sources += (ConfigSource(each.metadata.name, text) for text in each.data.values())
    migration = plan_migration(now, quotas, sources)
    if deployments is None:
        migration.lost.append("HAMi's default policies, if any: you may not list Deployments.")
    return migration


def _flags_of(workload: Controller) -> Iterator[ConfigSource]:
    for each in workload.spec.template["spec"]["containers"]:
        variables = (f"{entry['name']}={entry.get('value', '')}" for entry in each.get("env", []))
        words = [*each.get("command", []), *each.get("args", []), *variables]
        yield ConfigSource(workload.metadata.name, " ".join(words), is_config_map=False)


def plan_migration(
    now: Snapshot, quotas: Sequence[Quota], sources: Sequence[ConfigSource]
) -> Migration:
    config = read_old_config(sources)
    # The pods are read with the old system's names, which gpudeck may not have been given yet.
    aliases = now.settings.resource_aliases | config.values.get("resourceAliases", {})
    now = replace(now, settings=replace(now.settings, resource_aliases=aliases))
    by_node = {
        node.metadata.name: systems.systems_of(node.status.capacity, node.metadata.annotations)
        for node in now.nodes
    }
    present = [
        system for system in systems.SYSTEMS if any(system in each for each in by_node.values())
    ]
    pods = [
        pod
        for pod in now.pods
        if pod.spec.node_name and names_any_card(pod.containers, now.settings)
    ]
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
    inferred, units = _units(now, present, [each.text for each in sources])
    _take_plain_pods(now, by_node, config)
    config.lost += _lost_keys(now, pods)
    values = {
        "delivery": "device-plugin",
        "dialects": ["native", *(system.dialect for system in present)],
        **inferred,
        **config.values,
        "nodeSelector": {NODE_LABEL: "true"},
        "namespaceSelector": {"matchLabels": {NAMESPACE_LABEL: "true"}},
    }
    if classes := Counter(
        pod.spec.runtime_class_name for pod in theirs if pod.spec.runtime_class_name
    ):
        values.setdefault("runtimeClassName", classes.most_common(1)[0][0])
    settings = Settings.from_mapping(values, ignore_unknown=True)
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
    holders = pods if delivery_of(now.settings).LISTS_RESOURCES else theirs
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
        carried_over=[*dict.fromkeys(config.carried), *_honoured_cordons(now)],
        lost=list(dict.fromkeys(config.lost)),
        cordons=_cordons(now, config),
        teams=teams_for(quotas, settings),
        blocks_env_delivery=[
            *(f"pod {pod.full_name} holds a plugin's devices" for pod in holders),
            *(f"node {name} lists a plugin's capacity" for name in by_node if by_node[name]),
        ],
    )


def _take_plain_pods(now: Snapshot, by_node: Mapping[str, list[System]], config: OldConfig) -> None:
    """Pods that ask only for nvidia.com/gpu have no other plugin on a node that HAMi has left."""
    hamis = {
        name for name, each in by_node.items() if any(one.dialect == hami.NAME for one in each)
    }
    # If HAMi's count has another name, nvidia.com/gpu is NVIDIA's own plugin's.
    if not hamis or hami.CARDS in now.settings.resource_aliases.values():
        return
    plain = [pod for pod in now.pods if asks_only_for_nvidia_gpu(pod.containers, now.settings)]
    if theirs := [pod for pod in plain if pod.spec.node_name in ("", *hamis)]:
        config.carry(
            f"HAMi's placing of pods that ask only for {hami.CARDS}, such as "
            f"{theirs[0].full_name},",
            "takeNvidiaGpu",
            True,
        )
    else:
        config.lost.append(
            f"HAMi also places pods that ask only for {hami.CARDS}. It has none now; if any are "
            "to come, set takeNvidiaGpu."
        )


def _lost_keys(now: Snapshot, pods: Sequence[Pod]) -> list[str]:
    where: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for pod in pods:
        annotations = pod.metadata.annotations
        resources = {
            now.settings.usual_name(name) for each in pod.containers for name in each.limits
        }
        for place, names in (("pod annotation", annotations), ("resource", sorted(resources))):
            for name in names:
                if (
                    (key := find_key(name, place))
                    and not key.is_record
                    and key.objects_to(annotations)
                ):
                    where[name, key.note].append(pod.full_name)
    for node in now.nodes:
        for name in node.metadata.annotations:
            if (key := find_key(name, "node annotation")) and key.answer != "honoured":
                where[name, key.note].append(node.metadata.name)
    return [f"{name}, on {listed(users)}: it {note}." for (name, note), users in where.items()]


def _honoured_cordons(now: Snapshot) -> list[str]:
    nodes = [
        each.metadata.name
        for each in now.nodes
        if cordoned_cards(each.metadata.annotations, [hami.CORDON])
    ]
    return [f"{hami.CORDON} is still honoured, on {listed(nodes)}."] if nodes else []


def _cordons(now: Snapshot, config: OldConfig) -> list[str]:
    known = {node.metadata.name: node.metadata.annotations for node in now.nodes}
    commands = []
    for node, excluded in config.excluded.items():
        cards = sorted({*excluded, *cordoned_cards(known.get(node, {}), [CORDON_ANNOTATION])})
        annotation = f"{CORDON_ANNOTATION}={','.join(cards)}"
        commands.append(
            shlex.join(["kubectl", "annotate", "--overwrite", f"node/{node}", annotation])
        )
    return commands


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
        "Run the node's command under the cards to keep out of use, if it has one.",
        f"Have gpudeck adopt the node: kubectl label node NODE {NODE_LABEL}=true",
        f"Move a namespace, its Team first: kubectl label namespace NAME {NAMESPACE_LABEL}=true",
        "Run gpudeck doctor, and repeat for the other nodes and namespaces.",
        "Remove the old scheduler or extender and its webhook, and then the taints.",
    ]


_VOLCANOS_GANGS = (
    "Volcano's queues. Pods of its gangs and queues stay with Volcano. Set takeVolcanoGangs to "
    "move those with GPUs, gangs included, or takePodGroups={volcano} once its scheduler is gone"
)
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
        is_native = any(native.PREFIX in name for each in pod.containers for name in each.limits)
        is_gang = volcano.keeps(pod.metadata.annotations, Settings()) and not is_native
        if is_gang and names_any_card(pod.containers, now.settings):
            where[_VOLCANOS_GANGS].append(pod.full_name)
    if capped := [system.title for system in present if not system.counts_our_pods]:
        where["The cap on cores, and that on memory where a node fails the limiter's probe"] = (
            capped
        )
    return [f"{feature}: {listed(names, most=5)}" for feature, names in where.items()]
