"""Makes the digest when it is asked for. However many ask, it takes a bounded share of time."""

import asyncio
import math
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from gpudeck.cluster.kept_room import kept_rooms
from gpudeck.cluster.state import ClusterState
from gpudeck.decisions.queue import Queue
from gpudeck.fairshare.reports import TeamReport
from gpudeck.kube.affinity import repels_other_namespaces
from gpudeck.kube.disruption_budgets import SEVERAL
from gpudeck.kube.objects import Pod
from gpudeck.model.errors import InputError
from gpudeck.model.teams import Held
from gpudeck.model.usage import Usage
from gpudeck.placement.ledger import Host
from gpudeck.placement.transaction import Transaction
from gpudeck.serving.loops import Pacer
from gpudeck.snapshots.digest import BoundPod, Digest, DigestNode, DigestTeam, OwnPart, alias_of

# A digest is used again for this many times as long as it took to make.
_REUSE_FACTOR = 5
_BYTES_PER_SECOND = 50 << 20
_IN_TWO_TEAMS = "one of its namespaces is in another team too, and counts only against the first"


class _Made(NamedTuple):
    encoded: bytes
    nodes_by_namespace: dict[str, set[str]]
    positions: dict[str, dict[str, int]]
    """The positions of the waiting pods, by namespace and UID."""
    queue_length: int
    own_parts: dict[str, bytes]


class DigestServer:
    def __init__(
        self, state: ClusterState, queue: Queue, reports: Callable[[], Sequence[TeamReport]]
    ) -> None:
        self._state = state
        self._queue = queue
        self._reports = reports
        self._turn = asyncio.Lock()
        self._made = _Made(b"", {}, {}, 0, {})
        self._lasts_until_s = self._next_answer_s = -math.inf

    async def answer(self, namespace_uid: str) -> bytes:
        """An encoded `Answer`. Raises InputError if no namespace has the UID."""
        clock, known = self._state.clock, self._state.teams.namespaces.known
        async with self._turn:
            await asyncio.sleep(max(0.0, self._next_answer_s - clock.monotonic_s()))
            namespace = next((name for name in known if known[name].uid == namespace_uid), None)
            if namespace is None:
                raise InputError("gpudeck's scheduler knows no namespace of this UID")
            if (began_s := clock.monotonic_s()) >= self._lasts_until_s:
                self._made = _Made(b"", {}, {}, 0, {})  # So that there are never two in memory.
                self._made = await _Maker(self._state).make(self._queue)
                ended_s = clock.monotonic_s()
                self._lasts_until_s = ended_s + _REUSE_FACTOR * (ended_s - began_s)
            made = self._made
            if namespace not in made.own_parts:
                made.own_parts[namespace] = msgspec.json.encode(await self._own_part(namespace))
            body = b'{"v":1,"digest":%b,"own":%b}' % (made.encoded, made.own_parts[namespace])
            self._next_answer_s = clock.monotonic_s() + len(body) / _BYTES_PER_SECOND
            return body

    async def _own_part(self, namespace: str) -> OwnPart:
        state, usage, pacer = self._state, {}, Pacer()
        for node in self._made.nodes_by_namespace.get(namespace, ()):
            if whole := state.heartbeats.usage(node):
                there = state.ledger.allocations_on(node).items()
                usage[node] = _only(
                    whole, {key for key, each in there if each.namespace == namespace}
                )
            await pacer.pause_if_due()
        part = OwnPart(
            None, {}, usage, self._made.positions.get(namespace, {}), self._made.queue_length
        )
        if (team := state.teams.of(namespace)) is None:
            return part
        reports = (
            _seen_from(namespace, each) for each in self._reports() if each.name == team.name
        )
        alias = alias_of(state.teams.objects[team.name].metadata.uid)
        return replace(part, team=next(reports, None), names={alias: team.name})


def _seen_from(namespace: str, report: TeamReport) -> TeamReport:
    problems = [
        replace(each, message=_IN_TWO_TEAMS) if each.reason == "NamespaceInTwoTeams" else each
        for each in report.problems
    ]
    return replace(report, namespaces=[namespace], problems=problems)


def _only(usage: Usage, pods: set[object]) -> Usage:
    return replace(
        usage,
        containers=tuple(each for each in usage.containers if each.pod in pods),
        idle_seconds={uid: each for uid, each in usage.idle_seconds.items() if uid in pods},
        excesses=tuple(excess for excess in usage.excesses if excess.pod in pods),
    )


class _Maker:
    """The state may change between one node and the next."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._namespaces = _numbering()
        self._workloads = _numbering(None)
        self._budgets = _numbering("")
        self._nodes_by_namespace = defaultdict[str, set[str]](set)

    async def make(self, queue: Queue) -> _Made:
        # Somebody is waiting for it, so it rests only for long enough to let other calls in.
        state, pacer, nodes = self._state, Pacer(rest_factor=0.2), []
        for name in list(state.ledger.hosts):
            if host := state.ledger.hosts.get(name):
                # Encoded at once, so that the leader never holds all of it twice as objects.
                nodes.append(msgspec.Raw(msgspec.json.encode(self._node(host))))
            await pacer.pause_if_due()
        positions = defaultdict[str, dict[str, int]](dict)
        position = 0
        for position, turn in enumerate(queue.in_order(), 1):
            namespace = turn.entry.first.pod.metadata.namespace
            positions[namespace] |= dict.fromkeys(turn.entry.pods, position)
            await pacer.pause_if_due()
        budgets = {each.full_name: alias_of(each.metadata.uid) for each in state.disruption_budgets}
        budgets[SEVERAL] = SEVERAL
        with_affinity = state.pods.with_affinity.values()
        digest = Digest(
            nodes,  # type: ignore[arg-type]
            list(map(self._alias, self._namespaces)),
            [self._team(name) for name in state.teams.objects if state.teams.members[name]],
            [
                (budgets.get(name, ""), state.disruption_budgets.allowed.get(name, 0))
                for name in self._budgets
            ],
            list(kept_rooms(state)),
            sorted(state.nodes.offered),
            self._holdings(),
            self._namespaces_of(with_affinity),
            self._namespaces_of(filter(repels_other_namespaces, with_affinity)),
        )
        return _Made(msgspec.json.encode(digest), self._nodes_by_namespace, positions, position, {})

    def _holdings(self) -> dict[str, dict[str, Held]]:
        """Of bound pods, and only where teams need them: the leader keeps them up ever after."""
        state = self._state
        if not state.teams.by_name:
            return {}
        with Transaction(state.ledger) as transaction:
            for key in state.promised_keys():
                transaction.release(key)
            by_namespace = state.ledger.holdings.by_namespace
            return {self._alias(name): dict(held) for name, held in by_namespace.items()}

    def _namespaces_of(self, pods: Iterable[Pod]) -> list[str]:
        return list(map(self._alias, {each.metadata.namespace for each in pods}))

    def _alias(self, namespace: str) -> str:
        known = self._state.teams.namespaces.known.get(namespace)
        return alias_of(known.uid if known else secrets.token_hex())

    def _team(self, name: str) -> DigestTeam:
        teams = self._state.teams
        written, members = teams.objects[name], tuple(map(self._alias, teams.members[name]))
        spec = replace(written.spec, namespaces=members, namespace_selector=None)
        return DigestTeam(alias_of(written.metadata.uid), spec)

    def _node(self, host: Host) -> DigestNode:
        node, room = self._state.nodes.get(host.name), (host.cpu_milli, host.memory_mib, host.pods)
        labels, pods = node.metadata.labels, list(self._pods_on(host))
        return DigestNode(
            host.name,
            labels,
            node.spec,
            host.cards,
            *room,
            host.closed,
            pods,
            host.excesses,
            host.proofs,
        )

    def _pods_on(self, host: Host) -> Iterator[BoundPod]:
        state = self._state
        occupants, pinned, holds = state.pods.occupants, state.pods.pinned, {*state.holds}
        positions: dict[object, int] = {card.uuid: at for at, card in enumerate(host.cards)}
        positions |= {card.index: at for at, card in enumerate(host.cards)}
        for uid, each in state.ledger.allocations_on(host.name).items():
            if not isinstance(uid, str) or uid in holds:
                continue
            charges = []
            for charge in each.charges:
                if (at := positions.get(charge.card)) is not None or not isinstance(
                    charge.card, str
                ):
                    charges.append((at, charge[1:]))
                else:
                    charges += ((part, charge[1:]) for part in charge.positions_in(host.cards))
            own = occupant.metadata if (occupant := occupants.get(uid)) else None
            if own:
                self._nodes_by_namespace[each.namespace].add(host.name)
            yield BoundPod(
                uid,
                self._namespaces[each.namespace],
                self._workloads[each.workload],
                charges,
                each.cpu_milli,
                each.memory_mib,
                each.priority,
                each.is_granted,
                own is not None,
                uid in pinned,
                self._budgets[state.disruption_budgets.covering(own)] if own else 0,
                own.deletion_timestamp if own else None,
            )


def _numbering(*first: str | None) -> dict[Any, int]:
    """Gives each new key the next number."""
    return defaultdict(count(len(first)).__next__, {each: n for n, each in enumerate(first)})
