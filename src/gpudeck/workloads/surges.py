"""Whether a Deployment's rolling update has room for the pods that it starts beside the old."""

import math
import re
from fractions import Fraction
from typing import NamedTuple

import msgspec

from gpudeck.model.errors import InputError, quoted
from gpudeck.workloads.controllers import ControllerSpec
from gpudeck.workloads.kinds import Json, converted


class UpdateLimits(NamedTuple):
    surge: int
    unavailable: int


class Rollout(msgspec.Struct, rename="camel"):
    namespace: str
    name: str
    surge: int
    surge_that_fits: int
    stalls: bool
    """Whether no new pod fits, and no old one may stop first."""


def update_limits(spec: Json) -> UpdateLimits | None:
    """In pods, rounded as Kubernetes does. None if it starts no pod beside the old ones."""
    deployment = converted(spec, ControllerSpec)
    replicas = 1 if deployment.replicas is None else deployment.replicas
    update = deployment.strategy.rolling_update
    surge = math.ceil(_pods("maxSurge", update.max_surge, replicas))
    unavailable = math.floor(_pods("maxUnavailable", update.max_unavailable, replicas))
    is_rolling = deployment.strategy.type != "Recreate" and replicas > 0 and surge > 0
    return UpdateLimits(min(surge, replicas), unavailable) if is_rolling else None


def _pods(key: str, written: int | str, replicas: int) -> Fraction:
    if not (found := re.fullmatch(r"([0-9]{1,9})(%?)", str(written))):
        raise InputError(f"{key} is {quoted(written)}; write a number of pods or a percentage")
    return Fraction(int(found[1]) * replicas, 100) if found[2] else Fraction(found[1])
