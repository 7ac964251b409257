"""Checks each planned move against the pod that its controller would really create."""

from gpudeck.kube.client import Client
from gpudeck.operations.defrag.planner import DefragPlanner, Goal, Stage, moved_pod
from gpudeck.operations.defrag.replacement import NotAllowed, NotRecreated, recreated
from gpudeck.placement.allocations import Key
from gpudeck.placement.moves import Move
from gpudeck.snapshots.snapshot import Snapshot

_MOST_PLANS = 20


async def checked_plan(
    client: Client, now: Snapshot, goal: Goal | None, most_moves: int, namespace: str | None
) -> tuple[list[Stage], list[str]]:
    """With notes on what it leaves out. If a workload fails the check, it plans without it."""
    staying, notes = set[Key](), list[str]()
    for _ in range(_MOST_PLANS):
        planner = DefragPlanner(now, namespace=namespace, staying=staying)
        stages, before = planner.stages(goal, most_moves=most_moves), len(staying)
        for move in (move for stage in stages for move in stage.gain.moves):
            if move.uid not in staying and (
                why := await objection(client, now, planner, move, notes)
            ):
                notes.append(f"{moved_pod(now, move).full_name} stays: {why}.")
                staying |= now.state.ledger.allocations_of(move.source.workload).keys() | {move.uid}
        if len(staying) == before:
            return stages, [*dict.fromkeys(notes), *planner.notes]
    return [], [*dict.fromkeys(notes), f"None of {_MOST_PLANS} plans passed the checks."]


async def objection(
    client: Client, now: Snapshot, planner: DefragPlanner, move: Move, notes: list[str]
) -> str:
    """Empty if there is none."""
    old = moved_pod(now, move)
    try:
        return planner.objection(move, await recreated(client, old))
    except NotRecreated as error:
        return str(error)
    except NotAllowed:
        notes.append(
            f"You may not read the controllers of {old.metadata.namespace}, so its pods are taken "
            "to come back as they are."
        )
        return planner.objection(move, old)
