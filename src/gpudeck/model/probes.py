"""What the probes have shown about a node. The leader stores the verdicts on the Node."""

from collections.abc import Iterable, Iterator
from typing import Literal, Self

import msgspec

from gpudeck.model import records
from gpudeck.model.cards import Inventory
from gpudeck.model.usage import Protection

PROBES_ANNOTATION = "gpudeck.io/probes"
# A probe pod has this label, whose value is the tier that the pod tries.
PROBE_LABEL = "gpudeck.io/probe"
# The probe runs two processes at once, and the context of each may take a third of this.
PROBE_SHARE_MIB = 2048

Tier = Literal["driver", "limiter"]


class Trial(msgspec.Struct, frozen=True, gc=False):
    """What one probe tries. If any part of this changes, the node is probed again."""

    tier: Tier
    model: str
    driver: str
    cdi: bool
    limiter: str
    """The limiter's ID."""

    @classmethod
    def of(cls, tier: Tier, model: str, inventory: Inventory) -> Self:
        return cls(tier, model, inventory.driver, inventory.cdi, inventory.limiter)

    @property
    def title(self) -> str:
        return "the driver's limit" if self.tier == "driver" else "the limiter"


class Verdict(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    trial: Trial
    failure: str = ""
    """Empty if the probe passed."""
    retry: bool = False
    """Whether the probe failed without getting to try anything.

    Any other failure is final, since a fault that shows only now and then would pass in the end.
    """


class Verdicts(records.Record, frozen=True):
    NAME = "probes"

    verdicts: tuple[Verdict, ...]


class Proof(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """How far the probes have got with a node's cards of one model."""

    model: str
    verdicts: tuple[Verdict, ...] = ()
    """From the strongest tier down. All but the last are failures."""
    untried: Trial | None = None
    """The next tier to try, if no tier has passed."""

    @property
    def passed(self) -> Trial | None:
        return next((verdict.trial for verdict in self.verdicts if not verdict.failure), None)

    @property
    def protection(self) -> Protection:
        return self.passed.tier if self.passed else "watchdog"


def proofs_of(
    inventory: Inventory, verdicts: Iterable[Verdict], *, tries_driver: bool
) -> Iterator[Proof]:
    """A MIG slice needs no proof, since its hardware holds it to its size."""
    by_trial = {verdict.trial: verdict for verdict in verdicts}
    tiers: tuple[Tier, ...] = ("limiter",)
    if tries_driver and inventory.driver_limits:
        tiers = ("driver", *tiers)
    for model in dict.fromkeys(card.model for card in inventory.allocatable if not card.profile):
        trials = (Trial.of(tier, model, inventory) for tier in tiers if inventory.driver)
        known, untried = [], None
        for trial in trials:
            if trial not in by_trial:
                untried = trial
                break
            known.append(by_trial[trial])
            if not by_trial[trial].failure:
                break
        yield Proof(model, tuple(known), untried)
