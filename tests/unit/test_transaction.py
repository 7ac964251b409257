import random
from contextlib import suppress

import pytest

from gpudeck.model.cards import Card
from gpudeck.model.grants import Charge
from gpudeck.model.workloads import WorkloadId
from gpudeck.placement.allocations import Allocation
from gpudeck.placement.ledger import Host, Ledger
from gpudeck.placement.transaction import Transaction

WEB = WorkloadId("shop", "ReplicaSet", "web")


def any_allocation(chance):
    node = chance.choice("ab")
    charges = (Charge(f"GPU-{node}", chance.randrange(1, 999)),)
    return Allocation(node, charges, chance.randrange(99), workload=chance.choice([None, WEB]))


def filled(seed):
    chance, ledger = random.Random(seed), Ledger()
    for node in "ab":
        ledger.put_host(Host(node, (Card(f"GPU-{node}", 0, "T4", 16384),), 8000, pods=110))
    for uid in "pqr":
        ledger.put(uid, any_allocation(chance))
    return ledger


def change(target, seed):
    chance = random.Random(seed)
    for uid in chance.choices("pqrst", k=8):
        target.put(uid, chance.choice([None, any_allocation(chance)]))


def contents(ledger):
    arrays = ledger.table.free_mib, ledger.table.free_cpu_milli, ledger.table.free_pods
    return dict(ledger.allocations), dict(ledger.allocations_of(WEB)), str(arrays)


@pytest.mark.parametrize("seed", range(10))
def test_with_no_commit_nothing_is_left_even_after_an_error(seed):
    ledger = filled(seed)
    with suppress(KeyError), Transaction(ledger) as transaction:
        change(transaction, seed)
        transaction.add(any_allocation(random.Random(seed)))
        assert contents(ledger) != contents(filled(seed))
        raise KeyError
    assert contents(ledger) == contents(filled(seed))
    assert ledger.openings == filled(seed).openings


@pytest.mark.parametrize("seed", range(10))
def test_a_commit_leaves_what_plain_writes_would(seed):
    ledger, expected = filled(seed), filled(seed)
    with Transaction(ledger) as transaction:
        change(transaction, seed)
        transaction.commit()
    change(expected, seed)
    assert contents(ledger) == contents(expected)
    assert ledger.openings > filled(seed).openings
