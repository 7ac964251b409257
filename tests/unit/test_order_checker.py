"""Which room the order checker takes a waiter to have been denied, over synthetic histories."""

import json

import pytest

from tests.faults import order
from tests.faults.checker import RESIZE
from tests.faults.histories import History
from tests.whole_pods import attach_limit, beside, bound_claim, kept_apart, mounting


def contest(first=None, second=None, *, storage=(), **cluster):
    """Pods named first and second wait, in that order, and then the card a0 comes free."""
    history = History(*storage, **cluster)
    history.run("holder", "a0")
    history.wait("first", **(first or {}))
    history.wait("second", **(second or {}))
    history.delete("holder")
    return history


OVERTAKEN = [("second", "first")]
PREEMPTS = {"preemptionPolicy": "PreemptLowerPriority"}


@pytest.mark.parametrize(
    ("first", "second", "is_violation"),
    [
        pytest.param({}, {}, True, id="older"),
        pytest.param({"created": "1"}, {"created": "1"}, False, id="of the same second"),
        pytest.param({"created": "2", "priority": 1}, {"created": "1"}, True, id="higher"),
        pytest.param({}, {"priority": 1}, False, id="lower"),
        pytest.param({"mib": 4}, {}, True, id="smaller"),
        pytest.param({}, {"mib": 4}, True, id="larger"),
        pytest.param({"cards": 2}, {}, False, id="too many cards"),
        pytest.param({"mib": 17}, {}, False, id="too much memory"),
        pytest.param({"mib": 4}, {"mib": 4}, False, id="room for both"),
        pytest.param({"nodeSelector": {"name": "b"}}, {}, False, id="for another node"),
        pytest.param({"schedulingGates": [{"name": "hold"}]}, {}, False, id="gated"),
        pytest.param({"priority": 2}, {"priority": 1, **PREEMPTS}, False, id="by a preemptor"),
        pytest.param({}, {"team": "red", **PREEMPTS}, False, id="by a reclaimer"),
        pytest.param({"priority": 1, **PREEMPTS}, {}, False, id="making room elsewhere"),
        pytest.param(PREEMPTS, PREEMPTS, True, id="with nobody to preempt"),
    ],
)
def test_a_freed_card_is_for_the_first_waiter_that_can_take_it(first, second, is_violation):
    history = contest(first, second)
    history.bind("second", "a0")
    assert history.verdicts() == OVERTAKEN * is_violation


@pytest.mark.parametrize(
    ("first", "winner", "counts"),
    [({}, "first", (0, 1)), ({}, "second", (1, 1)), ({"cards": 2}, "second", (1, 0))],
)
def test_it_counts_the_bindings_that_it_could_judge(first, winner, counts):
    history = contest(first)
    history.bind(winner, "a0")
    history.checker.finish()
    assert (history.checker.behind_a_waiter, history.checker.contested) == counts


def test_a_violation_comes_with_its_history():
    history = contest()
    history.bind("second", "a0")
    history.checker.finish()
    lines = [line.strip() for line in history.checker.violations[0].splitlines()]
    assert lines[1] == "The room had been free for 0.010 s."
    assert lines[-4:] == [
        "-0.030 s, version 5: second waits: None, ''",
        "-0.020 s, version 6: second waits: Unschedulable, ''",
        "-0.010 s, version 7: holder has ended",
        "+0.000 s, version 8: second is on a with {'a0': 16}",
    ]


def test_a_new_pod_may_not_pass_the_queue():
    history = contest()
    history.run("new", "a0")
    assert history.verdicts() == [("new", "first")]


@pytest.mark.parametrize(("idle_s", "is_violation"), [(5, False), (40, True)])
def test_a_waiter_that_came_after_the_room_counts_only_after_a_safe_margin(idle_s, is_violation):
    history = History()
    history.wait("first")
    history.time_s += idle_s
    history.run("second", "a0")
    assert history.verdicts() == OVERTAKEN * is_violation


def test_room_may_have_been_reserved_before_a_higher_pod_joined_the_queue():
    history = History()
    history.run("holder", "a0")
    history.wait("low")
    history.delete("holder")
    history.wait("high", priority=1)
    history.time_s += 50
    history.bind("low", "a0")
    assert history.verdicts() == []


def test_a_pod_is_in_the_queue_before_kube_scheduler_has_tried_it():
    history = History()
    history.run("holder", "a0")
    history.create("first")
    history.delete("holder")
    history.run("second", "a0")
    assert history.verdicts() == OVERTAKEN


def test_room_may_have_been_reserved_before_there_was_enough_for_the_earlier_pod():
    history = History()
    history.run("left", "a0", mib=8)
    history.run("right", "a0", mib=8)
    history.wait("first")
    history.wait("second", mib=8)
    history.delete("left")
    history.delete("right")
    history.bind("second", "a0")
    assert history.verdicts() == []


@pytest.mark.parametrize(("priority", "is_violation"), [(1, False), (-1, True)])
def test_only_a_pod_that_is_ahead_can_have_had_the_rest_of_the_room(priority, is_violation):
    history = History()
    history.run("holder", "a0")
    history.wait("rival", mib=6, priority=priority)
    history.wait("first", mib=12)
    history.wait("second", mib=6)
    history.delete("holder")
    history.bind("second", "a0")
    assert history.verdicts() == OVERTAKEN * is_violation


@pytest.mark.parametrize(("asked_mib", "is_violation"), [(8, False), (4, True)])
def test_a_growth_can_have_had_the_rest_of_the_room(asked_mib, is_violation):
    history = History()
    history.run("grower", "a0", mib=4)
    history.run("holder", "a0", mib=12)
    history.wait("first", mib=12)
    history.wait("second", mib=4)
    history.annotate("grower", RESIZE, json.dumps({"container": "main", "memoryMiB": asked_mib}))
    history.delete("holder")
    history.bind("second", "a0")
    assert history.verdicts() == OVERTAKEN * is_violation


@pytest.mark.parametrize(("age_s", "is_violation"), [(600, False), (60, True)])
def test_the_rest_of_the_room_can_have_been_gathered_for_an_old_pod(age_s, is_violation):
    history = History(a=2)
    history.run("holder", "a0")
    history.wait("huge", cards=3)
    history.time_s += age_s
    history.wait("first", cards=2)
    history.wait("second", mib=4, nodeSelector={"name": "a"})
    history.run("brief", "a1")
    history.delete("holder")
    history.delete("brief")
    history.bind("second", "a1")
    assert history.verdicts() == OVERTAKEN * is_violation


def test_an_earlier_pod_can_have_been_given_other_room():
    history = contest(b=1)
    history.bind("second", "a0")
    assert history.verdicts() == []


def test_room_that_came_free_after_the_binding_is_no_excuse():
    history = History(b=1)
    history.run("elsewhere", "b0")
    history.run("holder", "a0")
    history.wait("first", "second")
    history.delete("holder")
    history.bind("second", "a0")
    history.delete("elsewhere")
    history.bind("first", "b0")
    assert history.verdicts() == OVERTAKEN


@pytest.mark.parametrize(("selector", "is_violation"), [({}, False), ({"name": "a"}, True)])
def test_an_earlier_pod_can_have_been_given_a_new_node(selector, is_violation):
    history = contest({"nodeSelector": selector}, added_labels={"name": "new"})
    history.bind("second", "a0")
    assert history.verdicts() == OVERTAKEN * is_violation


def test_a_new_node_can_have_been_bought_for_the_later_pod():
    history = contest(added_labels={"name": "new"})
    history.bind("second", "n0")
    assert history.verdicts() == []


@pytest.mark.parametrize("is_reported_late", [False, True])
def test_a_pod_whose_binding_failed_loses_its_turn(is_reported_late):
    history = contest()
    steps = [
        lambda: history.refuse("first", "SchedulerError"),
        lambda: history.bind("second", "a0"),
    ]
    for step in reversed(steps) if is_reported_late else steps:
        step()
    assert history.verdicts() == []


def test_a_pod_that_is_refused_again_has_its_turn_back():
    history = contest()
    history.refuse("first", "SchedulerError")
    history.bind("second", "a0")
    history.refuse("first")
    history.wait("third")
    history.delete("second")
    history.bind("third", "a0")
    assert history.verdicts() == [("third", "first")]


def test_a_much_later_failure_is_no_excuse():
    history = contest()
    history.bind("second", "a0")
    history.time_s += order.SETTLE_SECONDS
    history.refuse("first", "SchedulerError")
    assert history.verdicts() == OVERTAKEN


def test_a_deleted_pod_is_not_in_the_queue():
    history = contest()
    history.delete("first")
    history.bind("second", "a0")
    assert history.verdicts() == []


@pytest.mark.parametrize(("stall_s", "is_violation"), [(10, False), (5, True), (0, True)])
def test_an_offer_of_room_may_expire_only_in_a_long_stall(stall_s, is_violation):
    history = contest()
    history.checker.begin_stall(history.time_s)
    history.checker.end_stall(history.time_s + stall_s)
    history.time_s += 20
    history.bind("second", "a0")
    assert history.verdicts() == OVERTAKEN * is_violation


def test_a_stall_before_the_room_came_free_is_no_excuse():
    history = History()
    history.run("holder", "a0")
    history.wait("first", "second")
    history.checker.begin_stall(history.time_s)
    history.time_s += 20
    history.delete("holder")
    history.bind("second", "a0")
    assert history.verdicts() == OVERTAKEN


def test_an_outage_excuses_only_the_pods_that_waited_through_it():
    history = contest()
    history.checker.begin_outage(history.time_s)
    history.checker.end_outage(history.time_s)
    history.time_s += 2
    history.bind("second", "a0")
    history.wait("third", "fourth")
    history.delete("second")
    history.bind("fourth", "a0")
    assert history.verdicts() == [("fourth", "third")]


@pytest.mark.parametrize(("cards_can_fail", "is_violation"), [(True, False), (False, True)])
def test_a_card_that_the_later_pod_did_not_take_can_have_failed(cards_can_fail, is_violation):
    history = contest({"cards": 2}, a=2, cards_can_fail=cards_can_fail)
    history.bind("second", "a0")
    assert history.verdicts() == OVERTAKEN * is_violation


def test_a_long_history_is_judged_like_a_short_one():
    history = History()
    history.run("pod0", "a0")
    history.wait("starved")
    for number in range(1, 400):
        history.time_s += 1
        history.wait(f"pod{number}")
        history.delete(f"pod{number - 1}")
        history.bind(f"pod{number}", "a0")
    assert history.verdicts() == [(f"pod{number}", "starved") for number in range(1, 400)]


STORAGE = [
    *bound_claim("default-on-a", node="a"),
    *bound_claim("default-on-b", node="b"),
    *bound_claim("default-used"),
]


@pytest.mark.parametrize(
    ("neighbour", "first", "is_violation"),
    [
        pytest.param({}, {"requests": {"cpu": "9"}}, True, id="CPU that is free"),
        pytest.param({"requests": {"cpu": "2"}}, {"requests": {"cpu": "9"}}, False, id="no CPU"),
        pytest.param({}, {"requests": {"rdma/hca": "1"}}, True, id="a network card"),
        pytest.param(*[{"requests": {"rdma/hca": "1"}}] * 2, False, id="no network card"),
        pytest.param({}, mounting("default-on-a"), True, id="a volume here"),
        pytest.param({}, mounting("default-on-b"), False, id="a volume elsewhere"),
        pytest.param({}, mounting("default-missing"), False, id="no claim"),
        pytest.param(mounting("default-used"), mounting("default-on-a"), False, id="attach limit"),
        pytest.param({}, kept_apart("web"), True, id="no replica here"),
        pytest.param(kept_apart("web"), {"labels": {"app": "web"}}, False, id="a replica here"),
        pytest.param({}, beside("web"), False, id="no partner"),
    ],
)
def test_a_waiter_is_denied_only_room_that_suits_the_whole_pod(neighbour, first, is_violation):
    history = History(*STORAGE, attach_limit("a", 1), a=2)
    history.run("holder", "a0")
    history.run("neighbour", "a1", **neighbour)
    history.wait("first", **first)
    history.wait("second")
    history.delete("holder")
    history.bind("second", "a0")
    assert history.verdicts() == OVERTAKEN * is_violation


def test_a_free_card_out_of_reach_of_its_volume_is_no_other_room_for_a_waiter():
    history = contest(mounting("default-on-a"), storage=STORAGE, b=1)
    history.bind("second", "a0")
    assert history.verdicts() == OVERTAKEN


def test_a_waiter_has_the_cpu_that_the_bound_pod_found():
    history = History()
    history.run("holder", "a0", requests={"cpu": "9"})
    history.wait("first", "second", requests={"cpu": "9"})
    history.create("brief", cards=0, requests={"cpu": "9"}, nodeName="a")
    history.delete("holder")
    history.delete("brief")
    history.bind("second", "a0")
    assert history.verdicts() == OVERTAKEN
