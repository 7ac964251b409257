"""The fault run's order checker, over synthetic histories."""

import ast
import json
import random
from collections import deque
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.faults import checker, order, timelines
from tests.faults.checker import GANG, GANG_SIZE, GRANT, NEEDS, RESIZE, Card
from tests.faults.order import Cluster, Node, OrderChecker, Team
from tests.faults.timelines import TOUCHED

CARD_MIB = 16
TEAMS = {"red": Team("cards", 1, 3), "blue": Team("cards", 1, 3, weight=2)}


class History:
    """Nodes a and b have cards a0, a1 and so on. Each event comes 10 ms after the one before."""

    def __init__(self, *, a=1, b=0, teams=TEAMS, added_labels=None, cards_can_fail=False):
        nodes = {
            name: Node(
                {"name": name},
                {f"{name}{index}": Card(name, CARD_MIB) for index in range(count)},
                cards_can_fail,
            )
            for name, count in {"a": a, "b": b}.items()
        }
        self.checker = OrderChecker(Cluster(nodes, teams, added_labels))
        self.time_s = 0
        self.pods = {}

    def create(self, name, *, cards=1, mib=0, team="default", gang_size=0, cpu=None, **spec):
        """Each pod is a second younger than the one before. A pod job-0 is of the gang job."""
        annotations = {NEEDS: json.dumps([cards, mib])}
        if gang_size:
            annotations |= {GANG: name.split("-")[0], GANG_SIZE: str(gang_size)}
        metadata = {"name": name, "uid": name, "namespace": team, "annotations": annotations}
        metadata["creationTimestamp"] = spec.pop("created", f"{len(self.pods):05}")
        main = {"name": "main", "resources": {"requests": {"cpu": cpu} if cpu else {}}}
        spec = {"containers": [main], "preemptionPolicy": "Never", **spec}
        self.pods[name] = {"metadata": metadata, "spec": spec, "status": {}}
        self._send("ADDED", name)

    def wait(self, *names, **fields):
        for name in names:
            self.create(name, **fields)
            self.refuse(name)

    def run(self, name, *uuids, **fields):
        self.create(name, cards=len(uuids), **fields)
        self.bind(name, *uuids)

    def refuse(self, name, reason="Unschedulable"):
        self.pods[name]["status"] = {"conditions": [{"type": "PodScheduled", "reason": reason}]}
        self._send("MODIFIED", name)

    def annotate(self, name, key, value):
        self.pods[name]["metadata"]["annotations"][key] = value
        self._send("MODIFIED", name)

    def bind(self, name, *uuids):
        pod = self.pods[name]
        _, mib = json.loads(pod["metadata"]["annotations"][NEEDS])
        pod["spec"]["nodeName"] = uuids[0][0]
        pod["status"] = {}
        shares = [{"uuid": uuid, "memoryMiB": mib or CARD_MIB} for uuid in uuids]
        self.annotate(name, GRANT, json.dumps({"containers": {"main": shares}}))

    def delete(self, name):
        self._send("DELETED", name)

    def verdicts(self):
        """Returns each violation as the names of the bound pod and of the pod that it overtook."""
        self.checker.finish()
        headlines = (violation.splitlines()[0] for violation in self.checker.violations)
        return [
            tuple(word.split("/")[1] for word in headline.split() if "/" in word)
            for headline in headlines
        ]

    def _send(self, change, name):
        self.time_s += 0.01
        self.pods[name]["metadata"]["resourceVersion"] = str(round(self.time_s * 100))
        self.checker.see(change, self.pods[name], self.time_s)


def contest(first=None, second=None, **cluster):
    """Pods named first and second wait, in that order, and then the card a0 comes free."""
    history = History(**cluster)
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
        pytest.param({"cpu": "9"}, {"cpu": "1"}, False, id="more CPU"),
        pytest.param({"cpu": "9"}, {"cpu": "9"}, True, id="the same CPU"),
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
        "-0.030 s, version 5: second waits: None, '', touched 0 times",
        "-0.020 s, version 6: second waits: Unschedulable, '', touched 0 times",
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
    history.create("high", priority=1)
    history.delete("holder")
    history.refuse("high")
    history.time_s += 50
    history.bind("low", "a0")
    assert history.verdicts() == []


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


@pytest.mark.parametrize(("delay_s", "is_violation"), [(10, False), (1, True)])
def test_an_offer_of_room_may_expire(delay_s, is_violation):
    history = contest()
    history.annotate("first", TOUCHED, "1")
    history.time_s += delay_s
    history.bind("second", "a0")
    assert history.verdicts() == OVERTAKEN * is_violation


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


@pytest.mark.parametrize(
    ("first", "second", "held", "is_violation"),
    [
        pytest.param("default", "red", ["red"], True, id="no team, before a borrower"),
        pytest.param("blue", "default", [], True, id="guaranteed, before no team"),
        pytest.param("default", "blue", [], False, id="no team, after the guaranteed"),
        pytest.param("blue", "red", ["red"], True, id="guaranteed, before a borrower"),
        pytest.param("blue", "red", [], False, id="both guaranteed"),
        pytest.param("red", "blue", ["red"], False, id="a borrower, after the guaranteed"),
        pytest.param("blue", "red", ["red", "blue"] * 2, True, id="less borrowed for its weight"),
        pytest.param("red", "blue", ["red", "blue"] * 2, False, id="more borrowed for its weight"),
        pytest.param("blue", "red", ["red", "blue"], False, id="neither has borrowed"),
        pytest.param("blue", "red", ["red"] * 2 + ["blue"] * 3, False, id="at its team limit"),
    ],
)
def test_fair_share_comes_before_priority(first, second, held, is_violation):
    history = History(b=len(held))
    history.run("holder", "a0")
    for index, team in enumerate(held):
        history.run(f"held{index}", f"b{index}", team=team)
    history.wait("first", team=first)
    history.wait("second", team=second, priority=1)
    history.delete("holder")
    history.bind("second", "a0")
    assert history.verdicts() == OVERTAKEN * is_violation


@pytest.mark.parametrize(("team", "is_violation"), [("blue", False), ("default", True)])
def test_a_reservation_can_have_used_up_the_guarantee(team, is_violation):
    history = History(b=1)
    history.run("holder", "a0")
    history.wait("elsewhere", team=team, nodeSelector={"name": "b"})
    history.wait("first", team="blue", nodeSelector={"name": "a"})
    history.wait("second")
    history.delete("holder")
    history.bind("second", "a0")
    assert history.verdicts() == OVERTAKEN * is_violation


def test_a_guarantee_in_memory_is_counted_in_memory():
    history = History(b=1, teams={"red": Team("MiB", 20, 64)})
    history.run("holder", "a0")
    history.run("held", "b0", team="red")
    history.wait("small", team="red", mib=4)
    history.wait("large", team="red", mib=14, priority=1)
    history.delete("holder")
    history.bind("large", "a0")
    assert history.verdicts() == [("large", "small")]


def two_cards_held():
    history = History(a=2)
    history.run("holder", "a0", "a1")
    return history


@pytest.mark.parametrize(("priorities", "is_violation"), [((9, 0), True), ((9, 9), False)])
def test_a_gang_has_the_priority_of_its_lowest_member(priorities, is_violation):
    history = two_cards_held()
    history.wait("lone", cards=2, priority=5)
    for index, priority in enumerate(priorities):
        history.wait(f"job-{index}", gang_size=2, priority=priority)
    history.delete("holder")
    history.bind("job-0", "a0")
    history.bind("job-1", "a1")
    assert history.verdicts() == [("job-0", "lone")] * is_violation


@pytest.mark.parametrize("state", ["complete", "incomplete", "too large", "backing off"])
def test_a_gang_is_ahead_only_when_it_can_start(state):
    history = two_cards_held()
    members = [f"job-{index}" for index in range({"incomplete": 1, "too large": 3}.get(state, 2))]
    history.wait(*members, gang_size=max(2, len(members)))
    if state == "backing off":
        history.refuse("job-0", "SchedulerError")
        history.refuse("job-0")
    history.wait("lone")
    history.delete("holder")
    history.bind("lone", "a0")
    assert history.verdicts() == [("lone", "job-0")] * (state == "complete")


@pytest.mark.parametrize(
    ("leaver", "winner", "verdicts"),
    [
        pytest.param("job-1", "urgent", [("urgent", "job-2")], id="a replacement is passed"),
        pytest.param("job-1", "job-2", [], id="a replacement goes first"),
        pytest.param("holder", "urgent", [], id="a surplus member has no such claim"),
    ],
)
def test_a_gang_below_its_minimum_comes_first(leaver, winner, verdicts):
    history = History(a=3)
    history.create("job-0", gang_size=2)
    history.create("job-1", gang_size=2)
    history.bind("job-0", "a0")
    history.bind("job-1", "a1")
    history.run("holder", "a2")
    history.wait("urgent", priority=9)
    history.wait("job-2", gang_size=2)
    history.delete(leaver)
    history.bind(winner, "a1" if leaver == "job-1" else "a2")
    assert history.verdicts() == verdicts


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


class Job(NamedTuple):
    name: str
    team: str
    priority: int
    created: str
    size: int
    cards: int
    mib: int

    @property
    def pods(self):
        return [f"{self.name}-{index}" for index in range(self.size)]

    @property
    def cost(self):
        return self.size * self.cards * (self.mib or CARD_MIB) / CARD_MIB


class ToyScheduler:
    """A scheduler whose watch lags, and whose Bindings come late, in any order, or fail."""

    def __init__(self, seed, *, keeps_order):
        self.history = History(a=2, b=2)
        self._chance = random.Random(seed)
        self._keeps_order = keeps_order
        self._unseen = deque()
        self._queue = []
        self._room = {}
        """By job, the cards of each pod. The scheduler counts reserved and bound jobs alike."""
        self._reserved = []
        self._unbound = []
        self._bound = []

    def step(self):
        steps = [self._create, self._delete, self._watch, self._watch, self._cycle, self._bind]
        self._chance.choice(steps)()

    def _create(self):
        if len(self._unbound) < 8:
            choose = self._chance.choice
            number = len(self.history.pods)
            needs = choose([(1, 1, 0), (1, 1, 0), (1, 2, 0), (2, 1, 0), (1, 1, 5), (1, 1, 9)])
            team = choose(["default", *TEAMS])
            job = Job(f"job{number}", team, choose([0, 0, 1]), f"{number // 3:05}", *needs)
            fields = {"team": team, "priority": job.priority, "created": job.created}
            gang_size = job.size if job.size > 1 else 0
            self.history.wait(
                *job.pods, cards=job.cards, mib=job.mib, gang_size=gang_size, **fields
            )
            self._unbound.append(job)
            self._unseen.append(("refused", job))

    def _delete(self):
        jobs = self._chance.choices([self._bound, self._unbound, []], weights=[3, 1, 6])[0]
        if jobs:
            job = jobs.pop(self._chance.randrange(len(jobs)))
            for name in job.pods:
                self.history.delete(name)
            self._unseen.append(("deleted", job))

    def _watch(self):
        if self._unseen:
            event, job = self._unseen.popleft()
            if event == "refused":
                self._queue.append(job)
            else:
                self._room.pop(job, None)
                self._queue = [other for other in self._queue if other != job]

    def _cycle(self):
        self._chance.shuffle(self._queue)
        while fitting := [job for job in self._queue if self._place(job)]:
            job = min(fitting, key=self._rank) if self._keeps_order else fitting[0]
            self._room[job] = self._place(job)
            self._queue.remove(job)
            self._reserved.append(job)

    def _bind(self):
        if not self._reserved:
            return
        job = self._reserved.pop(self._chance.randrange(len(self._reserved)))
        if job not in self._unbound:
            return
        if self._chance.random() < 0.1:
            del self._room[job]
            for reason in ("SchedulerError", "Unschedulable"):
                for name in job.pods:
                    self.history.refuse(name, reason)
            self._unseen.append(("refused", job))
            return
        for name, uuids in zip(job.pods, self._room[job], strict=True):
            self.history.bind(name, *uuids)
        self._unbound.remove(job)
        self._bound.append(job)

    def _used(self, team):
        return sum(job.cost for job in self._room if job.team == team)

    def _rank(self, job):
        team = TEAMS.get(job.team)
        is_borrowing = bool(team) and self._used(job.team) + job.cost > team.guaranteed
        borrowed = is_borrowing and max(0, self._used(job.team) - team.guaranteed) / team.weight
        return is_borrowing, not team, borrowed, -job.priority, job.created

    def _place(self, job):
        if job.team in TEAMS and self._used(job.team) + job.cost > TEAMS[job.team].limit:
            return None
        free_mib = dict.fromkeys(["a0", "a1", "b0", "b1"], CARD_MIB)
        for other, placement in self._room.items():
            for uuids in placement:
                for uuid in uuids:
                    free_mib[uuid] -= other.mib or CARD_MIB
        roomy = [uuid for uuid, mib in free_mib.items() if mib >= (job.mib or CARD_MIB)]
        if job.cards == 2:
            return next(
                ([pair] for pair in (["a0", "a1"], ["b0", "b1"]) if {*pair} <= {*roomy}), []
            )
        return len(roomy) >= job.size and [[uuid] for uuid in roomy[: job.size]]


@pytest.mark.parametrize("keeps_order", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_races_are_never_taken_for_violations_and_do_not_hide_them(seed, keeps_order):
    scheduler = ToyScheduler(seed, keeps_order=keeps_order)
    for _ in range(5000):
        scheduler.step()
    assert bool(scheduler.history.verdicts()) != keeps_order
    assert scheduler.history.checker.contested > 10


@pytest.mark.parametrize("module", [checker, order, timelines])
def test_the_checkers_share_no_code_with_the_scheduler(module):
    imported = set()
    for statement in ast.walk(ast.parse(Path(module.__file__).read_text())):
        if isinstance(statement, ast.ImportFrom):
            imported.add(statement.module)
        elif isinstance(statement, ast.Import):
            imported.update(alias.name for alias in statement.names)
    of_the_project = {name for name in imported if name.startswith(("gpudeck", "tests"))}
    assert of_the_project <= {checker.__name__, timelines.__name__}
