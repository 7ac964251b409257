"""NVIDIA's names for MIG slices, under its device plugin's `mixed` strategy."""

from collections.abc import Mapping, Sequence

from gpudeck.dialects import native
from gpudeck.dialects.keys import ForeignKey, honoured, warned
from gpudeck.dialects.vocabulary import Amount, whole_number
from gpudeck.model.cards import MAX_CARDS_PER_NODE
from gpudeck.model.quantities import Quantity
from gpudeck.model.settings import Settings
from gpudeck.model.slices import PROFILES

PREFIX = "nvidia.com/mig-"

NAME = "mig"
# kube-scheduler has to be told each name that it is to ignore, so there can be no wildcard.
RESOURCES: tuple[str, ...] = tuple(PREFIX + profile for profile in PROFILES)
ANNOTATIONS: tuple[str, ...] = ()
KEYS: Sequence[ForeignKey] = (
    *honoured("resource", "is a number of such slices, if mig is among the dialects", *RESOURCES),
    *warned("resource", "is no profile that gpudeck knows; ask for it by memory", f"{PREFIX}*"),
)
IS_PER_CARD = False

unit_mib = native.unit_mib
variable_names = native.variable_names
variables = native.variables
annotations = native.annotations
recorded = native.recorded


def amounts(limits: Mapping[str, Quantity], settings: Settings) -> list[Amount]:
    return [
        Amount(name, "cards", count, profile=name.removeprefix(PREFIX))
        for name in limits
        if (count := whole_number(limits, name, most=MAX_CARDS_PER_NODE, unit="slices"))
    ]
