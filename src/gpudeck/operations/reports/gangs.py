"""The gangs and the gathered room, as `status` and `explain` show them."""

from collections.abc import Iterator

import msgspec

from gpudeck.cluster.gangs import Gang, Phase
from gpudeck.cluster.state import ClusterState
from gpudeck.model.kept_room import Purpose
from gpudeck.snapshots.snapshot import Snapshot


class GangReport(msgspec.Struct, rename="camel", kw_only=True):
    namespace: str
    name: str
    source: str
    """Where the name comes from: annotation, controller, volcano or coscheduling."""
    phase: Phase
    minimum: int | None
    """None while its PodGroup does not exist."""
    members: int
    """Those that exist, and are neither finished nor being deleted."""
    bound: int
    gated: int
    succeeded: int
    topology: str | None


class GatheredCard(msgspec.Struct, rename="camel"):
    node: str
    index: int


class GatheringReport(msgspec.Struct, rename="camel"):
    namespace: str
    name: str
    is_gang: bool
    cards: list[GatheredCard]


def gang_reports(state: ClusterState) -> Iterator[GangReport]:
    return (gang_report(state, state.gangs.by_name[name]) for name in sorted(state.gangs.by_name))


def gang_report(state: ClusterState, gang: Gang) -> GangReport:
    progress = state.gangs.progress(gang)
    return GangReport(
        namespace=gang.name.namespace,
        name=gang.name.name,
        source=gang.name.source,
        phase=progress.phase,
        minimum=progress.minimum.members if progress.minimum else None,
        members=gang.members,
        bound=len(gang.bound),
        gated=len(gang.gated),
        succeeded=state.gangs.succeeded.roles(gang).total(),
        topology=gang.topology or None,
    )


def gathering_report(now: Snapshot) -> GatheringReport | None:
    """None too if the room is for a pod that the user may not read."""
    rooms = [each for each in now.kept_rooms if each.purpose == Purpose.GATHERING]
    if not (rooms and (pod := now.pod(rooms[0].pod))):
        return None
    gang = now.state.gangs.of(rooms[0].pod)
    is_gang = gang is not None and now.state.gangs.progress(gang).holds_back
    cards = sorted({(room.node, share.index) for room in rooms for share in room.shares})
    name = gang.name.name if gang and is_gang else pod.metadata.name
    return GatheringReport(
        pod.metadata.namespace, name, is_gang, [GatheredCard(*each) for each in cards]
    )
