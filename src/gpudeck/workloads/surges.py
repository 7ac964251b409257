"""Whether a Deployment's rolling update has room for the pods that it starts beside the old."""

import math
import re
from fractions import Fraction
from typing import NamedTuple

import msgspec

from gpudeck.kube.objects import Slim
from gpudeck.model.errors import InputError, quoted
from gpudeck.workloads.kinds import Json, converted


class _RollingUpdate(Slim):
    max_surge: int | str = "25%"
    max_unavailable: int | str = "25%"


class _Strategy(Slim):
    type: str = "RollingUpdate"
    rolling_update: _RollingUpdate = msgspec.field(default_factory=_RollingUpdate)


class _Spec(Slim):
    replicas: int = 1
    strategy: _Strategy = msgspec.field(default_factory=_Strategy)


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
    read = converted(spec, _Spec)
    written = read.strategy.rolling_update
    surge = math.ceil(_pods("maxSurge", written.max_surge, read.replicas))
    unavailable = math.floor(_pods("maxUnavailable", written.max_unavailable, read.replicas))
    is_rolling = read.strategy.type != "Recreate" and read.replicas > 0 and surge > 0
    return UpdateLimits(min(surge, read.replicas), unavailable) if is_rolling else None


def _pods(key: str, written: int | str, replicas: int) -> Fraction:
    if not (found := re.fullmatch(r"([0-9]{1,9})(%?)", str(written))):
        raise InputError(f"{key} is {quoted(written)}; write a number of pods or a percentage")
    return Fraction(int(found[1]) * replicas, 100) if found[2] else Fraction(found[1])
