"""HAMi, for NVIDIA's cards."""

from collections.abc import Mapping, Sequence

from gpudeck.dialects import per_card
from gpudeck.dialects.vocabulary import Amount, Outcome
from gpudeck.model.grants import Charge, Grant
from gpudeck.model.lifetimes import Container
from gpudeck.model.quantities import Quantity
from gpudeck.model.requests import Ask
from gpudeck.model.settings import Settings

CARDS = "nvidia.com/gpu"
MEMORY = "nvidia.com/gpumem"
PERCENT = "nvidia.com/gpumem-percentage"
CORES = "nvidia.com/gpucores"
# HAMi does not use it for placement either.
PRIORITY = "nvidia.com/priority"

RECORD = "hami.io/vgpu-devices-allocated"
MODELS = "nvidia.com/use-gputype"
NOT_MODELS = "nvidia.com/nouse-gputype"
UUIDS = "nvidia.com/use-gpuuuid"
NOT_UUIDS = "nvidia.com/nouse-gpuuuid"
POLICIES = ("hami.io/gpu-scheduler-policy", "hami.io/node-scheduler-policy")
MODE = "nvidia.com/vgpu-mode"

NAME = "hami"
RESOURCES: tuple[str, ...] = (CARDS, MEMORY, PERCENT, CORES, PRIORITY)
ANNOTATIONS: tuple[str, ...] = (RECORD, "hami.io/vgpu-devices-to-allocate", "hami.io/vgpu-node")
IS_PER_CARD = True

variable_names = per_card.variable_names
variables = per_card.variables


def amounts(limits: Mapping[str, Quantity], settings: Settings) -> list[Amount]:
    names = (CARDS, MEMORY, PERCENT, CORES)
    return per_card.amounts(limits, names, unit_mib=settings.hami_memory_factor, percent_wins=False)


def annotations(asks: Sequence[Ask], outcome: Outcome) -> dict[str, str]:
    return {}


def recorded(
    annotations: Mapping[str, str], containers: Sequence[Container], settings: Settings
) -> tuple[Charge, ...]:
    segments = per_card.parse_segments(annotations.get(RECORD, "").split(";")[:-1], unit_mib=1)
    if segments is None:
        return ()
    # From HAMi 2.9 the init containers have segments too, and come first.
    for described in (containers, [each for each in containers if each.role == "app"]):
        if len(described) == len(segments):
            shares = {each.name: held for each, held in zip(described, segments, strict=True)}
            return Grant.of(shares).charges_of(containers)
    return per_card.all_at_once(segments)
