"""Other requests that a waiting pod could make, and that would fit now."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import replace

from gpudeck.dialects import mig
from gpudeck.dialects.options import SPLIT
from gpudeck.dialects.parse import DIALECTS, per_card_names
from gpudeck.dialects.policies import read_policy
from gpudeck.model.quantities import format_mib
from gpudeck.model.requests import Ask, CardChoice
from gpudeck.model.selections import ANY_CARD
from gpudeck.model.slices import PROFILES
from gpudeck.model.wording import counted
from gpudeck.operations.explain.diagnosis.diagnosed_pod import DiagnosedPod
from gpudeck.placement.engine import Placement


def other_sizes(waiting: DiagnosedPod) -> Iterator[str]:
    request = waiting.needs.request
    settings = waiting.state.settings
    ask = max(request.asks, key=lambda ask: (ask.memory_mib, ask.cards))
    whose = f" in container {ask.container}" if len(request.asks) > 1 else ""

    def place(changed: Ask) -> Placement | None:
        asks = tuple(changed if other is ask else other for other in request.asks)
        return waiting.place(replace(request, asks=asks))

    def fits(changed: Ask) -> bool:
        return place(changed) is not None

    def remedy(text: str, changed: Ask) -> str:
        return text + whose + waiting.caveat(place(changed))

    def largest(asked: int, resized: Callable[[int], Ask]) -> int:
        return bisect_left(range(1, asked), True, key=lambda size: not fits(resized(size)))

    hint = request.unit_hint
    if hint and not waiting.large_cards.any() and fits(replace(ask, memory_mib=hint.smaller_mib)):
        yield f"Check the unit: {hint.advice}"
    # A dialect can ask only for whole numbers of its unit.
    unit_mib = DIALECTS[ask.dialect].unit_mib(settings)
    asked_units = ask.memory_mib // unit_mib
    if units := largest(asked_units, lambda size: replace(ask, memory_mib=size * unit_mib)):
        on_each = f" on each of its {ask.cards} cards" if ask.cards > 1 else ""
        smaller = replace(ask, memory_mib=units * unit_mib)
        yield remedy(f"Ask for at most {format_mib(smaller.memory_mib)}{on_each}", smaller)
    if percent := largest(ask.memory_percent, lambda size: replace(ask, memory_percent=size)):
        yield remedy(f"Ask for at most {percent}% of a card", replace(ask, memory_percent=percent))
    if percent := largest(ask.compute_percent, lambda size: replace(ask, compute_percent=size)):
        yield remedy(f"Ask for at most {percent}% compute", replace(ask, compute_percent=percent))
    free_mib = waiting.state.ledger.table.free_mib * waiting.open_cards
    gap_mib = int(free_mib.max(initial=0)) // unit_mib * unit_mib
    # A mutex policy has no effect on whole cards, but would apply to the suggested share.
    _, wants_idle = read_policy(waiting.pod.metadata.annotations, settings)
    share = replace(ask, cards=1, memory_mib=gap_mib, wants_idle=wants_idle)
    if ask.whole and (cards := largest(ask.cards, lambda size: replace(ask, cards=size))):
        fewer = counted(cards, "slice" if ask.profile else "card")
        yield remedy(f"Ask for {fewer}", replace(ask, cards=cards))
    elif ask.profile:
        others = (name for name in PROFILES if fits(replace(ask, profile=name)))
        if profile := next(others, None):
            yield remedy(f"Ask for {mig.PREFIX}{profile}", replace(ask, profile=profile))
    elif ask.whole and gap_mib and fits(share):
        yield remedy(f"Ask for a share of at most {format_mib(gap_mib)}", share)
    if len(request.asks) == ask.cards == 1 and ask.memory_mib and not ask.tied:
        names = per_card_names(ask.dialect, settings)
        step_mib = unit_mib if names else 1
        for count in range(2, len(waiting.open_cards) + 1):
            steps = -(-ask.memory_mib // (count * step_mib))
            if fits(split := replace(ask, cards=count, memory_mib=steps * step_mib)):
                per_card = names and f"{names.cards}: {count} and {names.memory}: {steps}"
                setting = per_card or f'{SPLIT}: "{count}"'
                yield remedy(f"If it can use {count} cards, set {setting}", split)
                break


def other_cards(waiting: DiagnosedPod) -> Iterator[str]:
    request = waiting.needs.request
    choice = waiting.needs.request.choice
    shared = tuple(replace(ask, wants_idle=False) for ask in request.asks)
    if shared != request.asks and (placement := waiting.place(replace(request, asks=shared))):
        caveat = waiting.caveat(placement)
        yield f"Let it join a card that is in use, by taking mutex out of its card policy{caveat}"
    if choice.is_narrow and (placement := waiting.place(replace(request, choice=CardChoice()))):
        uuids = {share.uuid for share in placement.grant.shares}
        host = waiting.state.ledger.hosts[placement.node]
        cards = [card for card in host.cards if card.uuid in uuids]
        models = sorted({card.model for card in cards if not choice.allows_model(card.model)})
        indexes = [
            str(card.index)
            for card in cards
            for names in [{card.index, card.uuid.lower()}]
            if names & choice.not_cards or (choice.cards and not names & choice.cards)
        ]
        wanted = [f"the model {' and '.join(models)}"] * bool(models)
        wanted += [f"card {', '.join(indexes)} of {placement.node}"] * bool(indexes)
        if choice.claimed != ANY_CARD:
            others = waiting.place(replace(request, choice=replace(choice, claimed=ANY_CARD)))
            if others:
                cards_of = f"the cards of {others.node}{waiting.caveat(others)}"
                yield f"Widen its claim's selectors, so that it may use {cards_of}"
        elif wanted:
            yield f"Allow {', and '.join(wanted)}{waiting.caveat(placement)}"
