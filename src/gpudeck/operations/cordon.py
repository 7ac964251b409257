"""Keeps new pods off single cards, by an annotation on their node."""

from collections.abc import Sequence

from gpudeck.dialects.rivals import CORDON_KEYS, cordoned_cards
from gpudeck.kube.client import Client
from gpudeck.kube.errors import ApiError
from gpudeck.kube.objects import Object
from gpudeck.kube.paths import NODES, path_to
from gpudeck.model.cards import CORDON_ANNOTATION, INVENTORY_ANNOTATION, Card, Inventory
from gpudeck.model.errors import InputError, UnreadableRecord, quoted

_ATTEMPTS = 5


async def set_cordoned(
    client: Client, node: str, names: Sequence[str], *, cordoned: bool
) -> list[Card]:
    """`names` are the cards' host indexes or UUIDs. Returns the cards that they name."""
    path = path_to(NODES, name=node)
    for attempt in range(1, _ATTEMPTS + 1):
        metadata = (await client.get(path, Object)).metadata
        try:
            known = Inventory.decode(metadata.annotations[INVENTORY_ANNOTATION]).everything
        except (KeyError, UnreadableRecord):
            raise InputError(f"node {node} has no cards that gpudeck knows of") from None
        cards = [_find(known, name, node) for name in names]
        lists = {key: cordoned_cards(metadata.annotations, [key]) for key in CORDON_KEYS}
        if cordoned:
            # The UUID is stored, so that the cordon follows the card if its index changes.
            lists = {CORDON_ANNOTATION: lists[CORDON_ANNOTATION] | {card.uuid for card in cards}}
        else:
            freed = {name for card in cards for name in _names(card, card.uuid)}
            lists = {key: listed - freed for key, listed in lists.items()}
        written = {key: ",".join(sorted(listed)) or None for key, listed in lists.items()}
        patch = {"resourceVersion": metadata.resource_version, "annotations": written}
        try:
            await client.patch(path, {"metadata": patch})
            break
        except ApiError as error:
            if not error.is_conflict or attempt == _ATTEMPTS:
                raise
    return cards


def _names(card: Card, uuid: str) -> list[str]:
    """Returns the names that refer to the card. An index never refers to a single MIG slice."""
    return [uuid] if card.profile else [uuid, str(card.index)]


def _find(cards: tuple[Card, ...], name: str, node: str) -> Card:
    # A card that has vanished may share its index with its replacement, so healthy cards come
    # first.
    for card in sorted(cards, key=lambda card: bool(card.fault)):
        if name.strip().lower() in _names(card, card.uuid.lower()):
            return card
    indexes = ", ".join(str(index) for index in sorted({card.index for card in cards})) or "none"
    raise InputError(f"node {node} has no card {quoted(name)}; it has {indexes}")
