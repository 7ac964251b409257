"""`gpudeck cordon` and `gpudeck uncordon`."""

from gpudeck.cli import output
from gpudeck.cli.options import AS_KUBECTL, Connection
from gpudeck.kube.errors import ApiError
from gpudeck.kube.objects import NODES, Object, path_segment
from gpudeck.model.cards import (
    CORDON_ANNOTATION,
    INVENTORY_ANNOTATION,
    Card,
    Inventory,
    cordoned_uuids,
)
from gpudeck.model.errors import InputError, UnreadableRecord, quoted

_ATTEMPTS = 5


async def cordon(node: str, card: str, /, *more: str, connection: Connection = AS_KUBECTL) -> None:
    """Keep new pods off a card. Those on it go on running.

    Args:
        node: The card's node.
        card: Its host index or its UUID.
        more: Further cards of that node.
    """
    await _change(connection, node, (card, *more), cordoned=True)


async def uncordon(
    node: str, card: str, /, *more: str, connection: Connection = AS_KUBECTL
) -> None:
    """Let a cordoned card take pods again.

    Args:
        node: The card's node.
        card: Its host index or its UUID.
        more: Further cards of that node.
    """
    await _change(connection, node, (card, *more), cordoned=False)


async def _change(
    connection: Connection, node: str, names: tuple[str, ...], *, cordoned: bool
) -> None:
    path = f"{NODES}/{path_segment(node)}"
    async with connection.client() as client:
        for attempt in range(1, _ATTEMPTS + 1):
            metadata = (await client.get(path, Object)).metadata
            try:
                known = Inventory.decode(metadata.annotations[INVENTORY_ANNOTATION]).cards
            except (KeyError, UnreadableRecord):
                raise InputError(f"node {node} has no cards that gpudeck knows of") from None
            cards = [_find(known, name, node) for name in names]
            # By UUID, so that the cordon follows the card if its index changes.
            uuids, before = {card.uuid for card in cards}, cordoned_uuids(metadata.annotations)
            written = ",".join(sorted(before | uuids if cordoned else before - uuids)) or None
            try:
                await client.patch(
                    path,
                    {
                        "metadata": {
                            "resourceVersion": metadata.resource_version,
                            "annotations": {CORDON_ANNOTATION: written},
                        }
                    },
                )
                break
            except ApiError as error:
                if not error.is_conflict or attempt == _ATTEMPTS:
                    raise
    for card in cards:
        output.show(
            output.plain(
                f"{node} card {card.index} ({card.uuid}) {'cordoned' if cordoned else 'uncordoned'}"
            )
        )


def _find(cards: tuple[Card, ...], name: str, node: str) -> Card:
    # A card that vanished may have left its index to the one that replaced it.
    for card in sorted(cards, key=lambda card: bool(card.fault)):
        if name.strip().lower() in (str(card.index), card.uuid.lower()):
            return card
    indexes = ", ".join(str(index) for index in sorted({card.index for card in cards})) or "none"
    raise InputError(f"node {node} has no card {quoted(name)}; it has {indexes}")
