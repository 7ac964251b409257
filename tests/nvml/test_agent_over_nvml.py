"""The agent's real NVML code, through the real nvidia-ml-py, down to a stand-in library."""

import os
from dataclasses import replace

import pytest

from gpudeck.agent.hardware.foreign import foreign_mib, smoothed_mib
from gpudeck.agent.hardware.health import GOOD_CHECKS, GOOD_CHECKS_AFTER_XID
from gpudeck.agent.hardware.nvml import NvmlSource
from gpudeck.agent.hardware.source import Process, Reading
from gpudeck.model.cards import Card, Inventory
from tests.nvml.agent import Agent
from tests.nvml.standin import (
    FUNCTION_NOT_FOUND,
    GPU_IS_LOST,
    HANGS,
    NOT_SUPPORTED,
    stand_in_cards,
)
from tests.waiting import eventually


async def test_each_card_is_published_with_its_own_size_in_pci_order(driver):
    first, second = stand_in_cards(2)
    first.bus, first.total_mib, first.reserved_mib, first.model = (
        9,
        81559,
        480,
        "NVIDIA H100 80GB HBM3",
    )
    driver.show([first, second])
    assert await Agent().check() == Inventory.of(
        (Card(second.uuid, 1, "Tesla T4", 16384), Card(first.uuid, 0, first.model, 81559, 480))
    )


async def test_an_old_drivers_reserve_is_still_not_offered(driver):
    driver.show(stand_in_cards(1, reserved_mib=448, memory_v2_error=FUNCTION_NOT_FOUND))
    assert (await Agent().check()).cards[0].offered_mib == 16384 - 448


async def test_links_and_numa_nodes_are_published(driver):
    cards = stand_in_cards(6)
    for card, linked_bus in zip(cards, (2, -2, 0, -2, -1, -2), strict=True):
        card.linked_bus = linked_bus
    driver.show(cards)
    (driver.folder / "0000:04:00.0").mkdir()
    (driver.folder / "0000:04:00.0" / "numa_node").write_text("1\n")
    published = (await Agent().check()).cards
    assert [card.link_group for card in published] == [0, 1, 0, 1, None, 1]
    assert [card.numa_node for card in published] == [None] * 4 + [1, None]


def test_processes_are_read_once_each_or_not_at_all(driver):
    driver.show(stand_in_cards(2), processes=[(0, 7, 100), (0, 8, 200), (1, 9, -1)])
    source = NvmlSource()
    assert source.count() == 2
    assert source.read(0).processes == (Process(7, 100), Process(8, 200))
    assert source.read(1).processes is None
    assert source.cgroup_of(os.getpid())
    assert source.cgroup_of(0) == ""


@pytest.mark.parametrize(
    ("error", "fault"), [(GPU_IS_LOST, "NVML: GPU is lost"), (HANGS, "it does not answer")]
)
async def test_a_card_that_fails_or_hangs_leaves_alone_and_returns_after_good_checks(
    driver, error, fault
):
    cards, agent = stand_in_cards(4), Agent()
    driver.show(cards)
    await agent.check()
    cards[2].error = error
    driver.show(cards)
    assert await agent.faults(2) == ["", "", fault, ""]
    cards[2].error = 0
    driver.show(cards)

    async def answers_again():
        return not (await agent.surveyor.poll()).failures

    await eventually(answers_again, "the end of the hung call")
    assert await agent.faults(GOOD_CHECKS - 1) == ["", "", fault, ""]
    assert await agent.faults() == [""] * 4


async def test_a_card_that_never_answered_is_reported_beside_the_rest(driver):
    cards = stand_in_cards(2)
    cards[0].error = GPU_IS_LOST
    driver.show(cards)
    inventory = await Agent().check()
    assert ([card.index for card in inventory.cards], inventory.unread) == (
        [1],
        ("card 0: NVML: GPU is lost",),
    )


async def test_only_a_cards_own_xid_takes_it_out_and_a_restart_does_not_forgive_it(driver):
    cards, agent = stand_in_cards(2), Agent()
    driver.show(cards)
    await agent.check()
    driver.show(cards, xids=[(0, 13), (0, 31), (0, 43), (1, 79)])
    inventory = await agent.check()
    assert [card.fault for card in inventory.cards] == ["", "the driver reported Xid 79"]
    restarted = Agent(inventory)
    assert (await restarted.faults(GOOD_CHECKS_AFTER_XID - 1))[1]
    assert await restarted.faults() == ["", ""]


@pytest.mark.parametrize("sequel", [{"error": GPU_IS_LOST}, {"recovery": 1}, {"uuid": "GPU-other"}])
async def test_an_xids_quarantine_outlasts_a_later_fault_and_a_restart(driver, sequel):
    (card,), agent = stand_in_cards(1), Agent()
    driver.show([card])
    await agent.check()
    driver.show([card], xids=[(0, 79)])
    await agent.check()
    driver.show([replace(card, **sequel)])
    published = await agent.check(held={card.uuid})
    assert "Xid" not in published.cards[0].fault
    driver.show([card])
    restarted = Agent(Inventory.decode(published.encode()))
    assert await restarted.faults(GOOD_CHECKS_AFTER_XID - 1) == ["the driver reported Xid 79"]
    assert (await restarted.check()).cards == (Card(card.uuid, 0, "Tesla T4", 16384),)


@pytest.mark.parametrize(("action", "need"), [(1, "a reset"), (4, "a reset"), (2, "a reboot")])
async def test_a_card_that_needs_a_reset_or_a_reboot_stays_out_until_it_has_had_one(
    driver, action, need
):
    cards, agent = stand_in_cards(2), Agent()
    cards[1].recovery = -1
    driver.show(cards)
    await agent.check()
    driver.show([replace(cards[0], recovery=action), cards[1]], xids=[(0, 119)])
    expected = [f"the driver says that the card needs {need}", ""]
    assert await agent.faults(2) == expected
    restarted = Agent(await agent.check())
    assert await restarted.faults(2 * GOOD_CHECKS_AFTER_XID) == expected
    driver.show(cards)
    assert await restarted.faults(GOOD_CHECKS) == ["", ""]


async def test_what_the_kernel_caches_on_a_card_that_is_a_numa_node_is_still_offered(driver):
    cards = stand_in_cards(2, total_mib=97871, used_mib=40960)
    cards[0].numa_node = 1
    driver.show(cards, processes=[(0, 7, 1024), (1, 7, 1024)])
    assert [card.foreign_mib for card in (await Agent().check()).cards] == [1024, 40960]


async def test_a_vanished_card_is_listed_for_as_long_as_a_pod_holds_it(driver):
    (old, kept, new), agent = stand_in_cards(3), Agent()
    driver.show([old, kept])
    await agent.check()
    driver.show([kept, new])
    listed = (await agent.check(held={old.uuid})).cards
    assert [(card.uuid, card.index, card.fault) for card in listed] == [
        (old.uuid, 0, "the card has vanished"),
        (kept.uuid, 0, ""),
        (new.uuid, 1, ""),
    ]
    assert [card.uuid for card in (await agent.check()).cards] == [kept.uuid, new.uuid]


async def test_cards_that_cannot_be_shared_say_why(driver):
    cards = stand_in_cards(3)
    cards[0].mig, cards[1].memory_error = 1, NOT_SUPPORTED
    driver.show(cards)
    assert await Agent().faults(2) == [
        "the card is in MIG mode",
        "the card does not report its memory; set agent.fallbackMemory",
        "",
    ]
    assert (await Agent(fallback_memory_mib=4096).check()).cards[1] == Card(
        cards[1].uuid, 1, "Tesla T4", 4096
    )


async def test_a_late_driver_closes_the_node_without_losing_its_cards(driver):
    (card,) = stand_in_cards(1)
    published = Inventory.of((Card(card.uuid, 0, "Tesla T4", 16384),))
    agent = Agent(published)
    inventory = await agent.check()
    assert (inventory.cards, inventory.problem) == (
        published.cards,
        "the driver cannot be used: NVML: Driver Not Loaded",
    )
    driver.show([card])
    assert await agent.check() == published


@pytest.mark.parametrize(
    ("used_mib", "processes", "expected_mib"),
    [
        (3018, (Process(1, 1000), Process(2, 2000)), 2000),
        (1009, (Process(1, 1000),), 0),
        (9000, (Process(1, 1000),), 8000),
        (3000, None, 0),
        (9000, None, 9000 - 4096),
    ],
    ids=["another's", "a pod's own", "unlisted", "within the grants", "past the grants"],
)
def test_only_what_is_not_a_pods_own_use_is_foreign(used_mib, processes, expected_mib):
    reading = Reading("GPU-a", 0, "T4", (0,), 16384, used_mib=used_mib, processes=processes)
    assert foreign_mib(reading, lambda pid: pid == 1, granted_mib=4096) == expected_mib


def test_foreign_use_is_published_when_it_lasts_and_not_as_it_wavers():
    readings = [0, 900, 0, 1000, 1000, 950, 1010, *[300] * 6, *[0] * 6]
    assert published_mib(readings) == [0] * 4 + [1024] * 8 + [320] * 6 + [0]


def test_foreign_use_that_swings_is_published_once():
    assert set(published_mib([4000, 4000, 0, 0, 0] * 20)) == {4032}


def published_mib(readings):
    published = [0]
    for count in range(1, len(readings) + 1):
        published.append(smoothed_mib(published[-1], readings[:count]))
    return published[1:]


def test_utilisation_is_per_process_and_unknown_where_the_driver_has_none(driver):
    driver.show(stand_in_cards(1), processes=[(0, 11, 100), (0, 12, 100)])
    source = NvmlSource()
    source.count()

    def percents():
        card = source.read(0)
        return [each.utilisation_percent for each in (card, *card.processes)]

    assert percents() == [None] * 3
    driver.tell("busy", 0)
    assert percents() == [0, 0, 0]
    driver.tell("busy", 80)
    assert percents() == [80, 80, 0]


def test_the_drivers_limit_is_read_from_the_containers_cgroup(driver, tmp_path):
    root = tmp_path / "cgroup"
    for name in ("crio-conmon-abc.scope", "crio-abc.scope", "cri-containerd-def.scope"):
        (root / "kubepods.slice" / name).mkdir(parents=True)
    driver.show(stand_in_cards(1))
    source = NvmlSource(root)
    source.count()
    (root / "cgroup.controllers").touch()
    assert not source.read(0).has_driver_limits
    driver.tell("cuda", 13040)
    driver.tell("crio-abc.scope", 4096)
    assert (source.read(0).has_driver_limits, source.read(0).cuda_version) == (True, 13040)
    assert [source.driver_limit_mib(0, each) for each in ("abc", "def", "xyz")] == [
        4096,
        None,
        None,
    ]
    (root / "cgroup.controllers").unlink()
    assert not source.read(0).has_driver_limits
