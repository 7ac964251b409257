"""The order checker, over the histories of a toy scheduler that is full of races."""

import random
from collections import deque
from typing import NamedTuple

import pytest

from tests.faults.histories import CARD_MIB, TEAMS, History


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
