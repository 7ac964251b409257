"""The custom resource Team, and the checks that the API server's schema makes of one."""

from fractions import Fraction
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import fields

from gpudeck.kube.objects import LabelSelector, Object, Slim
from gpudeck.model import durations, quantities
from gpudeck.model.cards import model_words
from gpudeck.model.errors import InputError, quoted, suggestion
from gpudeck.model.teams import CARD, Budget, IdleRule, Team, Unit

API_VERSION = "gpudeck.io/v1"
_MOST_MIB = 1 << 48


class _Amount(Slim):
    cards: Annotated[float, Meta(ge=0, le=1_000_000)] | None = None
    memory: str | int | None = None


class _Budget(Slim):
    models: Annotated[tuple[str, ...], Meta(max_length=32)] = ()
    guaranteed: _Amount | None = None
    limit: _Amount | None = None


class _Idle(Slim):
    after: str
    action: Literal["warn", "evict"] = "warn"


class TeamSpec(Slim):
    namespaces: tuple[str, ...] = ()
    namespace_selector: LabelSelector | None = None
    budgets: Annotated[tuple[_Budget, ...], Meta(max_length=32)] = ()
    weight: Annotated[int, Meta(ge=1, le=1_000_000)] = 1
    idle: _Idle | None = None


class TeamObject(Object):
    spec: TeamSpec = field(default_factory=TeamSpec)
    status: dict[str, Any] = field(default_factory=dict)


def team_of(written: TeamObject) -> Team:
    spec, budgets = written.spec, []
    if written.metadata.read_error:
        raise InputError(written.metadata.read_error)
    if not spec.namespaces and spec.namespace_selector is None:
        raise InputError("a Team needs namespaces or a namespaceSelector")
    for position, each in enumerate(spec.budgets):
        try:
            budgets.append(_budget(each))
        except InputError as error:
            raise InputError(f"budgets[{position}]: {error}") from None
    idle = IdleRule(durations.to_seconds(spec.idle.after), spec.idle.action) if spec.idle else None
    if idle and not idle.after_s:
        raise InputError("idle.after must be more than 0s")
    return Team(written.metadata.name, tuple(budgets), spec.weight, idle)


def refuse_unknown_fields(written: object, read: object, path: str) -> None:
    """As kubectl does. `read` is what was made of `written`."""
    if isinstance(written, dict) and isinstance(read, Struct):
        known = {each.encode_name: getattr(read, each.name) for each in fields(read)}
        for key, value in written.items():
            if key not in known:
                raise InputError(
                    f"{path}: unknown field {quoted(key)}; {suggestion(str(key), known)}"
                )
            refuse_unknown_fields(value, known[key], f"{path}.{key}")
    elif isinstance(written, list) and isinstance(read, tuple):
        for position, pair in enumerate(zip(written, read, strict=True)):
            refuse_unknown_fields(*pair, f"{path}[{position}]")


def _budget(written: _Budget) -> Budget:
    if not all(map(model_words, written.models)):
        raise InputError("a model needs a name")
    if (most := written.limit or written.guaranteed) is None:
        raise InputError("a budget needs guaranteed or limit")
    unit, limit = _amount(most)
    guaranteed_unit, guaranteed = _amount(written.guaranteed) if written.guaranteed else (unit, 0)
    if guaranteed_unit != unit:
        raise InputError("guaranteed and limit must both be in cards, or both in memory")
    if limit < guaranteed:
        raise InputError("limit must be at least guaranteed")
    return Budget(written.models, unit, guaranteed, limit)


def _amount(written: _Amount) -> tuple[Unit, int]:
    if written.cards is not None and written.memory is None:
        return Unit.CARDS, int(Fraction(str(written.cards)) * CARD)
    if written.memory is None or written.cards is not None:
        raise InputError("write either cards or memory")
    size_bytes = quantities.parse(written.memory)
    if size_bytes and size_bytes < quantities.MIB:
        raise InputError("memory is in bytes; give it a unit, as in 200Gi")
    return Unit.MEMORY, min(_MOST_MIB, size_bytes // quantities.MIB)
