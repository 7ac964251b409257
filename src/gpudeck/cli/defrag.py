"""`gpudeck defrag`."""

from typing import Annotated

import msgspec

from gpudeck.cli import output
from gpudeck.cli.options import AS_KUBECTL, Connection, Namespace, Output
from gpudeck.cluster import snapshot
from gpudeck.cluster.snapshot import Snapshot
from gpudeck.model.errors import InputError
from gpudeck.operations.defrag.checks import checked_plan
from gpudeck.operations.defrag.executor import Executor
from gpudeck.operations.defrag.planner import Goal, Stage
from gpudeck.placement.ledger import Allocation
from gpudeck.serving import http as serving


class Spot(msgspec.Struct):
    node: str
    cards: list[int]

    def __str__(self) -> str:
        return f"{self.node} card {', '.join(map(str, self.cards))}"


class PlannedMove(msgspec.Struct):
    namespace: str
    name: str
    source: Spot = msgspec.field(name="from")
    target: Spot = msgspec.field(name="to")


class PlannedGain(msgspec.Struct):
    moves: list[PlannedMove]
    room: Spot
    pod: str | None
    """The waiting pod that then fits there. None if a whole card is freed."""

    def __str__(self) -> str:
        return f"{self.pod} fits on {self.room}" if self.pod else f"{self.room} is wholly free"


def defrag(
    *,
    goal: Goal | None = None,
    max_moves: Annotated[int, serving.POSITIVE] = 20,
    apply: bool = False,
    timeout_seconds: Annotated[int, serving.POSITIVE] = 600,
    namespace: Namespace = None,
    output_format: Output = None,
    connection: Connection = AS_KUBECTL,
) -> None:
    """Find few moves that fit the waiting pods, or else that free whole cards.

    Args:
        goal: Only fit the waiting pods, or only free cards.
        max_moves: The most pods to move.
        apply: Carry out the moves, one at a time.
        timeout_seconds: How long to wait for each replacement to be ready.
        namespace: Move only this namespace's pods.
    """

    async def work() -> None:
        async with connection.client() as client:
            now = await snapshot.of_live_cluster(client, with_budgets=True)
            stages, notes = await checked_plan(client, now, goal, max_moves, namespace)
            gains = [described(now, stage) for stage in stages]
            if output_format in ("json", "yaml"):
                output.dump({"gains": gains, "notes": notes}, as_yaml=output_format == "yaml")
            else:
                for note in notes:
                    output.show(output.plain(note, "yellow"))
                _show(gains, is_applied=apply)
            if apply and stages:
                await Executor(client, now, timeout_seconds).carry_out(stages)

    if serving.run_until_signalled(work()):
        raise InputError("interrupted; no more pods are moved")


def described(now: Snapshot, stage: Stage) -> PlannedGain:
    def spot(allocation: Allocation) -> Spot:
        host, uuids = (
            now.state.ledger.hosts[allocation.node],
            {each.card for each in allocation.charges},
        )
        return Spot(
            allocation.node, sorted(card.index for card in host.cards if card.uuid in uuids)
        )

    moves = []
    for move in stage.gain.moves:
        pod = now.state.pods.occupants[move.uid].metadata
        moves.append(
            PlannedMove(pod.namespace, pod.name, spot(move.source), spot(move.target.allocation))
        )
    return PlannedGain(
        moves, spot(stage.gain.room.allocation), stage.waiter.full_name if stage.waiter else None
    )


def _show(gains: list[PlannedGain], *, is_applied: bool) -> None:
    if not gains:
        output.show(
            output.plain("No moves were found that would fit a waiting pod or free a card.")
        )
        return
    for gain in gains:
        rows = [
            (f"{each.namespace}/{each.name}", str(each.source), str(each.target))
            for each in gain.moves
        ]
        output.show(
            output.table(("MOVE", "FROM", "TO"), rows),
            output.plain(f"Then {gain}.", "green"),
            output.plain(""),
        )
    moves = output.counted(sum(len(gain.moves) for gain in gains), "move")
    won = output.counted(len(gains), "more pod" if gains[0].pod else "more whole card")
    hint = "" if is_applied else " --apply carries them out."
    output.show(output.plain(f"{moves}, for {won}.{hint}"))
