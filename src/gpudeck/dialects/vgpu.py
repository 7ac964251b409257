"""Volcano's vgpu."""

from collections.abc import Mapping, Sequence

from gpudeck.dialects import per_card
from gpudeck.dialects.vocabulary import Amount, Outcome
from gpudeck.model.grants import Charge
from gpudeck.model.lifetimes import Container
from gpudeck.model.quantities import Quantity
from gpudeck.model.requests import Ask
from gpudeck.model.settings import Settings

CARDS = "volcano.sh/vgpu-number"
MEMORY = "volcano.sh/vgpu-memory"
PERCENT = "volcano.sh/vgpu-memory-percentage"
CORES = "volcano.sh/vgpu-cores"

RECORD = "volcano.sh/vgpu-ids-new"
UUIDS = "volcano.sh/vgpu-use-gpuuuid"
NOT_UUIDS = "volcano.sh/vgpu-nouse-gpuuuid"
POLICY = "volcano.sh/vgpu-podgroup-policy"
MODE = "volcano.sh/vgpu-mode"

NAME = "vgpu"
RESOURCES: tuple[str, ...] = (CARDS, MEMORY, PERCENT, CORES)
ANNOTATIONS: tuple[str, ...] = (RECORD, "volcano.sh/devices-to-allocate", "volcano.sh/vgpu-node")
IS_PER_CARD = True

variable_names = per_card.variable_names
variables = per_card.variables


def amounts(limits: Mapping[str, Quantity], settings: Settings) -> list[Amount]:
    names = (CARDS, MEMORY, PERCENT, CORES)
    return per_card.amounts(
        limits, names, unit_mib=settings.volcano_memory_factor, percent_wins=True
    )


def annotations(asks: Sequence[Ask], outcome: Outcome) -> dict[str, str]:
    return {}


def recorded(
    annotations: Mapping[str, str], containers: Sequence[Container], settings: Settings
) -> tuple[Charge, ...]:
    """Only app containers have segments, so all of them count at once."""
    written = annotations.get(RECORD, "").split(";")
    segments = per_card.parse_segments(written, unit_mib=settings.volcano_memory_factor)
    return per_card.all_at_once(segments) if segments else ()
