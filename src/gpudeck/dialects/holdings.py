"""What a bound pod holds, whoever placed it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpudeck.dialects.reading import DIALECTS, names_gpu_resource, read_request
from gpudeck.dialects.rivals import FOREIGN_RESOURCES
from gpudeck.model import quantities
from gpudeck.model.errors import InputError, UnreadableRecord
from gpudeck.model.grants import GRANT_ANNOTATION, Charge, Grant
from gpudeck.model.lifetimes import Container, peak, stages_of
from gpudeck.model.settings import Settings

_ANY_CARD_WHOLE = Charge(None, 0, whole=True)


class Holding(NamedTuple):
    charges: tuple[Charge, ...] = ()
    problem: str = ""
    """Why the pod's cards are not known. Its memory is then kept free on each card of the node."""


def read_holding(
    annotations: Mapping[str, str], containers: Sequence[Container], settings: Settings
) -> Holding:
    problem = "it has no grant"
    if GRANT_ANNOTATION in annotations:
        try:
            return Holding(
                Grant.decode(annotations[GRANT_ANNOTATION]).charges(stages_of(containers))
            )
        except UnreadableRecord as error:
            problem = str(error)
    for resource in FOREIGN_RESOURCES:
        if any(quantities.parse(container.limits.get(resource, 0)) for container in containers):
            return Holding((_ANY_CARD_WHOLE,), f"another plugin gave it {resource}")
    if not names_gpu_resource(containers):
        return Holding()
    try:
        # The pod's options may be gone or changed by now. Without them the amounts are totals.
        request = read_request({}, containers, settings)
    except InputError as error:
        return Holding((_ANY_CARD_WHOLE,), f"{problem}, and {error}")
    if not request.asks:
        return Holding()
    memory_mib = peak({ask.container: ask.memory_mib for ask in request.asks}, request.stages)
    whole = any(not ask.memory_mib for ask in request.asks)
    dialects = {ask.dialect for ask in request.asks}
    if len(dialects) == 1 and (indexes := DIALECTS[dialects.pop()].recorded_indexes(annotations)):
        return Holding(tuple(Charge(index, memory_mib, whole=whole) for index in indexes))
    return Holding((Charge(None, memory_mib, whole=whole),), problem)
