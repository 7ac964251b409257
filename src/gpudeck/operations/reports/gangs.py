"""The gangs and the gathered room, as `status` and `explain` show them."""

from collections.abc import Iterator
from itertools import starmap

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
    """This is None while the gang's PodGroup does not exist."""
    members: int
    """How many members exist, and are neither finished nor being deleted."""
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


def gathering_report(snapshot: Snapshot) -> GatheringReport | None:
    """Returns None if no room is being gathered, or the user may not read the room's pod."""
    rooms = [room for room in snapshot.kept_rooms if room.purpose == Purpose.GATHERING]
    if not (rooms and (pod := snapshot.pod(rooms[0].pod))):
        return None
    gang = snapshot.state.gangs.of(rooms[0].pod)
    is_gang = gang is not None and snapshot.state.gangs.progress(gang).holds_back
    cards = sorted({(room.node, share.index) for room in rooms for share in room.shares})
    name = gang.name.name if gang and is_gang else pod.metadata.name
    return GatheringReport(pod.metadata.namespace, name, is_gang, [*starmap(GatheredCard, cards)])
