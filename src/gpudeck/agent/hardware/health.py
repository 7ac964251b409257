"""From surveys to an inventory. A card leaves service alone and at once, and earns its way back.

Pure: time is counted in checks.
"""

from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import Self

from msgspec.structs import replace

from gpudeck.agent.hardware.foreign import smoothed_mib
from gpudeck.agent.hardware.polling import Poll
from gpudeck.agent.hardware.source import NoHardware, Reading
from gpudeck.agent.hardware.topology import link_groups
from gpudeck.model.cards import VANISHED, Card, Inventory

# These are a program's own faults, such as a bad address. The card is fine.
APPLICATION_XIDS = frozenset({13, 31, 43, 45, 68, 109})
GOOD_CHECKS = 3
# A card that reported an Xid usually still answers, so answering proves less.
GOOD_CHECKS_AFTER_XID = 30
CHECKS_TO_FORGET = 360
_XID = "the driver reported Xid"


@dataclass
class _Record:
    card: Card
    order: tuple[int, ...]
    checks_owed: int = 0
    checks_missed: int = 0
    last_foreign_mib: int | None = None

    @classmethod
    def restored(cls, card: Card, position: int) -> Self:
        """The count starts again. Publishing it would take a write to the Node at each check."""
        # The first release recorded an Xid only in the fault.
        if (code := card.fault.removeprefix(f"{_XID} ")).isdecimal():
            card = replace(card, xid=int(code))
        checks = GOOD_CHECKS * bool(card.fault) if card.xid is None else GOOD_CHECKS_AFTER_XID
        return cls(card, (0, position), checks)

    def fail(self, fault: str, *, checks: int) -> None:
        """The newest fault is the one shown, and the longest wait is the one served."""
        self.card, self.checks_owed = replace(self.card, fault=fault), max(checks, self.checks_owed)

    def quarantine(self, xid: int) -> None:
        self.fail(f"{_XID} {xid}", checks=GOOD_CHECKS_AFTER_XID)
        self.card = replace(self.card, xid=xid)

    def pass_check(self) -> None:
        self.checks_owed = max(0, self.checks_owed - 1)
        if not self.checks_owed:
            self.card = replace(self.card, fault="", xid=None)
        elif self.card.xid is not None:
            self.card = replace(self.card, fault=f"{_XID} {self.card.xid}")


class Health:
    def __init__(self, published: Inventory, *, fallback_memory_mib: int = 0) -> None:
        """Starts from what an earlier agent published, so that a restart forgives no fault."""
        self._fallback_memory_mib = fallback_memory_mib
        self._records = {
            card.uuid: _Record.restored(card, position)
            for position, card in enumerate(published.cards)
        }

    def check(self, poll: Poll, foreign_mib: Mapping[str, int], held: Set[str]) -> Inventory:
        """`foreign_mib` and `held`, the cards that pods hold, are by UUID."""
        if failure := poll.driver_failure:
            # The cards are as they were: nothing is known of them, not even that they vanished.
            is_cpu_node = isinstance(failure, NoHardware) and not self._records
            return self._inventory(
                problem="" if is_cpu_node else f"the driver cannot be used: {failure}"
            )
        groups = link_groups(poll.readings)
        for reading in poll.readings:
            self._take_in(reading, foreign_mib[reading.uuid], groups.get(reading.uuid))
        seen = {reading.uuid: reading.index for reading in poll.readings}
        for uuid in self._records.keys() - seen.keys():
            self._miss(uuid, poll, is_held=uuid in held)
        for xid in poll.xids:
            if xid.code not in APPLICATION_XIDS and xid.uuid in self._records:
                self._records[xid.uuid].quarantine(xid.code)
        known = {record.card.index for uuid, record in self._records.items() if uuid not in seen}
        unread = (
            f"card {index}: {why}"
            for index, why in sorted(poll.failures.items())
            if index not in known
        )
        return self._inventory(unread=tuple(unread))

    def _take_in(self, reading: Reading, foreign_mib: int, link_group: int | None) -> None:
        memory_mib = self._fallback_memory_mib if reading.memory_mib is None else reading.memory_mib
        card = Card(reading.uuid, reading.index, reading.model, memory_mib, reading.reserved_mib)
        record = self._records.setdefault(reading.uuid, _Record(card, reading.pci_address))
        previous_mib = foreign_mib if record.last_foreign_mib is None else record.last_foreign_mib
        smooth_mib = smoothed_mib(record.card.foreign_mib, previous_mib, foreign_mib)
        # It is there again, so its pods must not be taken for lost while it earns its way back.
        fault = (
            "the card has just come back" if record.card.fault == VANISHED else record.card.fault
        )
        record.card = replace(
            card,
            foreign_mib=smooth_mib,
            fault=fault,
            link_group=link_group,
            numa_node=reading.numa_node,
            xid=record.card.xid,
        )
        record.order, record.last_foreign_mib, record.checks_missed = (
            reading.pci_address,
            foreign_mib,
            0,
        )
        record.pass_check()
        if reading.recovery:
            record.fail(
                f"the driver says that the card needs {reading.recovery}", checks=GOOD_CHECKS
            )
        elif reading.is_in_mig_mode:
            record.fail("the card is in MIG mode", checks=1)
        elif not memory_mib:
            record.fail("the card does not report its memory; set agent.fallbackMemory", checks=1)

    def _miss(self, uuid: str, poll: Poll, *, is_held: bool) -> None:
        record = self._records[uuid]
        if poll.failures:
            # It may be any of the cards that did not answer, if the numbering has changed.
            why = poll.failures.get(record.card.index) or min(poll.failures.values())
            record.fail(why, checks=GOOD_CHECKS)
            return
        record.fail(VANISHED, checks=GOOD_CHECKS)
        record.checks_missed += 1
        is_replaced = any(reading.index == record.card.index for reading in poll.readings)
        if not is_held and (is_replaced or record.checks_missed > CHECKS_TO_FORGET):
            del self._records[uuid]

    def _inventory(self, *, problem: str = "", unread: tuple[str, ...] = ()) -> Inventory:
        records = sorted(self._records.values(), key=lambda record: record.order)
        return replace(
            Inventory.of(tuple(record.card for record in records)), problem=problem, unread=unread
        )
