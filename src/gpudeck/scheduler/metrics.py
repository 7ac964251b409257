"""The scheduler's metrics. Those of single cards and pods come from the agents."""

from collections import Counter as Tally
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from gpudeck.autoscaling.shape_status import ShapeReport
from gpudeck.cluster.gangs import Phase
from gpudeck.cluster.state import ClusterState
from gpudeck.decisions.capacity import FreeRoom
from gpudeck.decisions.queue import Queue
from gpudeck.fairshare.reports import TeamReport
from gpudeck.model.kept_room import Purpose
from gpudeck.model.quantities import MIB
from gpudeck.model.resizes import ResizeOutcome

REGISTRY = CollectorRegistry()
FILTER_SECONDS = Histogram(
    "gpudeck_filter_duration_seconds",
    "The time that it takes to choose a pod's cards.",
    buckets=(0.0005, 0.001, 0.002, 0.005, 0.01, 0.025, 0.1, 0.5, 2),
    registry=REGISTRY,
)
BINDINGS = Counter("gpudeck_bindings", "Attempts to bind a pod.", ["result"], registry=REGISTRY)
NOMINATIONS = Counter(
    "gpudeck_nominations", "Times that a pod was sent outside its sample.", registry=REGISTRY
)
PREEMPTIONS = Counter("gpudeck_preemptions", "Times that room was made.", registry=REGISTRY)
EVICTIONS = Counter("gpudeck_evictions", "Pods that gpudeck evicted.", ["cause"], registry=REGISTRY)
GANG_STARTS = Counter(
    "gpudeck_gang_starts", "Attempts to bind a gang.", ["result"], registry=REGISTRY
)
GATHERINGS_GIVEN_UP = Counter(
    "gpudeck_gatherings_given_up", "Times that gathered room did not drain.", registry=REGISTRY
)
RESIZES = Counter("gpudeck_resizes", "Steps of resizing a share.", ["result"], registry=REGISTRY)
PROBES = Counter("gpudeck_probes", "Probe pods that have ended.", ["result"], registry=REGISTRY)
NODE_REQUESTS = Counter(
    "gpudeck_node_requests", "Placeholders that were created.", ["shape"], registry=REGISTRY
)
GRANTED_CARD_SECONDS, USED_CARD_SECONDS = (
    Counter(
        f"gpudeck_{name}_card_seconds", meaning, ["namespace", "team", "model"], registry=REGISTRY
    )
    for name, meaning in (
        ("granted", "The cards that bound pods hold, over time."),
        ("used", "What they really use of those, in memory or in busy time, whichever is more."),
    )
)
Gauge(
    "gpudeck_start_time_seconds", "When this replica's counters began.", registry=REGISTRY
).set_to_current_time()
for _result in ("bound", "failed"):
    BINDINGS.labels(_result)
    GANG_STARTS.labels(_result)
for _result in ("passed", "failed", "withdrawn"):
    PROBES.labels(_result)
for _outcome in ResizeOutcome:
    RESIZES.labels(_outcome)
for _cause in ("preempted", "reclaimed", "idle", "over-share", "lost-card", "half-bound"):
    EVICTIONS.labels(_cause)


class ClusterMetrics(Collector):
    def __init__(self, state_if_leading: Callable[[], tuple[ClusterState, Queue] | None]) -> None:
        self._state_if_leading = state_if_leading

    def collect(self) -> Iterator[GaugeMetricFamily]:
        leading = self._state_if_leading()
        yield GaugeMetricFamily(
            "gpudeck_leader", "Whether this replica leads.", leading is not None
        )
        if leading:
            state, queue = leading
            entries = sum(len(line.entries) for line in list(queue.lines.values()))
            yield GaugeMetricFamily(
                "gpudeck_queue_entries", "Pods and gangs in the queue.", entries
            )
            yield from _cards(state)
            yield from _proofs(state)
            yield from _waiting(state)
            yield from _gangs(state)


class TeamMetrics(Collector):
    def __init__(self, reports: Callable[[], Sequence[TeamReport]]) -> None:
        self._reports = reports

    def collect(self) -> Iterator[GaugeMetricFamily]:
        teams = self._reports()
        for figure, meaning in (
            ("guaranteed", "What a budget guarantees."),
            ("limit", "The most that a budget allows."),
            ("used", "What the team holds of a budget."),
            ("borrowed", "What it holds above the guarantee."),
        ):
            for unit, suffix, scale in (("cards", "cards", 1), ("MiB", "bytes", MIB)):
                family = GaugeMetricFamily(
                    f"gpudeck_team_{figure}_{suffix}", meaning, labels=["team", "budget"]
                )
                # Two budgets may name the same models, and a series may appear only once.
                amounts = {
                    (team.name, each.title): getattr(each, figure)
                    for team in teams
                    for each in reversed(team.budgets)
                    if each.unit == unit
                }
                for labels, amount in amounts.items():
                    family.add_metric(labels, amount * scale)
                yield family
        for name, meaning, values in (
            (
                "waiting_pods",
                "The team's pods that have no node.",
                [each.waiting_pods for each in teams],
            ),
            (
                "waiting_within_guarantee_pods",
                "Those of them that its guarantee has room for.",
                [each.waiting_within_guarantee for each in teams],
            ),
            ("problems", "What is wrong with the Team.", [len(each.problems) for each in teams]),
        ):
            family = GaugeMetricFamily(f"gpudeck_team_{name}", meaning, labels=["team"])
            for team, value in zip(teams, values, strict=True):
                family.add_metric([team.name], value)
            yield family


class ShapeMetrics(Collector):
    def __init__(self, reports: Callable[[], Sequence[ShapeReport]]) -> None:
        self._reports = reports

    def collect(self) -> Iterator[GaugeMetricFamily]:
        shapes = self._reports()
        for name, meaning, figure in (
            ("nodes", "The shape's nodes.", "nodes"),
            ("max_nodes", "The most that there may be.", "max_nodes"),
            ("placeholders", "Nodes that are asked for, and have no GPU pod yet.", "placeholders"),
            ("paused", "Whether its nodes were overdue, and none is asked for.", "is_paused"),
        ):
            family = GaugeMetricFamily(f"gpudeck_shape_{name}", meaning, labels=["shape"])
            for each in shapes:
                family.add_metric([each.name], getattr(each, figure))
            yield family


def _cards(state: ClusterState) -> Iterator[GaugeMetricFamily]:
    by_model = FreeRoom(state).by_model()
    for name, meaning, figure in (
        ("cards", "Cards, in service or not.", "cards"),
        ("unavailable_cards", "Cards that take no new pods.", "unavailable_cards"),
        ("idle_cards", "Cards that a pod could get whole.", "free_whole_cards"),
        ("idle_slices", "MIG slices that a pod could get.", "free_slices"),
        ("offered_bytes", "Memory of the cards that take new pods.", "offered_mib"),
        ("excess_bytes", "Memory that pods use beyond their shares.", "excess_mib"),
        ("kept_bytes", "Memory that is held or gathered for pods.", "kept_mib"),
        ("free_bytes", "Memory that new pods could get.", "free_mib"),
        (
            "largest_free_share_bytes",
            "The most that is free on one card.",
            "largest_free_share_mib",
        ),
    ):
        family = GaugeMetricFamily(f"gpudeck_cluster_{name}", meaning, labels=["model"])
        scale = MIB if name.endswith("_bytes") else 1
        for each in by_model:
            family.add_metric([str(each.model)], getattr(each, figure) * scale)
        yield family
    closed = Tally(each.message for each in state.ledger.closed.values())
    family = GaugeMetricFamily(
        "gpudeck_closed_nodes", "Nodes that take no pods.", labels=["reason"]
    )
    for reason, nodes in closed.items():
        family.add_metric([reason], nodes)
    yield family


def _proofs(state: ClusterState) -> Iterator[GaugeMetricFamily]:
    family = GaugeMetricFamily(
        "gpudeck_proven_nodes",
        "Nodes, by the strongest limit that has passed a probe on their cards of one model.",
        labels=["model", "protection"],
    )
    proofs = (proof for host in list(state.ledger.hosts.values()) for proof in host.proofs)
    for labels, nodes in Tally((proof.model, proof.protection) for proof in proofs).items():
        family.add_metric(labels, nodes)
    yield family


def _waiting(state: ClusterState) -> Iterator[GaugeMetricFamily]:
    waiting = list(state.pods.waiting())
    oldest = min(filter(None, (pod.metadata.creation_timestamp for pod in waiting)), default=None)
    age_s = (state.clock.now() - datetime.fromisoformat(oldest)).total_seconds() if oldest else 0
    reserved = sum(room.purpose != Purpose.GATHERING for room in state.reservations)
    for name, meaning, value in (
        ("waiting_pods", "GPU pods that have no node.", len(waiting)),
        ("longest_wait_seconds", "The age of the oldest of them.", max(0, age_s)),
        ("holds", "Bindings and growths that the watch has yet to show.", len(state.holds)),
        ("reservations", "Pods for which room is being made.", reserved),
    ):
        yield GaugeMetricFamily(f"gpudeck_{name}", meaning, value)


def _gangs(state: ClusterState) -> Iterator[GaugeMetricFamily]:
    phases = Tally(state.gangs.progress(each).phase for each in list(state.gangs.by_name.values()))
    family = GaugeMetricFamily("gpudeck_gangs", "Gangs that have members.", labels=["phase"])
    for phase in get_args(Phase):
        family.add_metric([phase], phases[phase])
    yield family
    rooms = [room.allocation for room in state.reservations.of(Purpose.GATHERING)]
    cards = {(room.node, charge.card) for room in rooms for charge in room.charges}
    yield GaugeMetricFamily(
        "gpudeck_gathered_cards", "Cards on which room is being gathered.", len(cards)
    )
