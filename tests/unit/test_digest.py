"""What is worked out from the leader's digest agrees with what the whole cluster gives."""

import asyncio

import jsonpatch
import msgspec
import pytest

from gpudeck.admission.mutation import prepare_pod
from gpudeck.decisions.queue import Queue
from gpudeck.fairshare.reports import team_reports
from gpudeck.kube.objects import Metadata, Object
from gpudeck.model.errors import InputError
from gpudeck.operations.defrag.planner import DefragPlanner
from gpudeck.operations.defrag.report import described
from gpudeck.operations.explain.report import explanation_of
from gpudeck.operations.queue import queue_of
from gpudeck.operations.status import status_of
from gpudeck.scheduler.digests import DigestServer
from gpudeck.snapshots.digest import Answer, alias_of
from gpudeck.snapshots.partial import PartialSnapshot
from tests.builders import allowing, cards, node, pod, slim, team, within
from tests.unit.fleets import OTHERS, OWN, Fleet
from tests.unit.simulation import Simulation
from tests.unit.virtual_time import in_virtual_time


def server_of(state, queue, reports=list):
    server = DigestServer(state, queue, reports)
    keys = [Object(Metadata("kube-root-ca.crt", name, f"key-{name}")) for name in (OWN, *OTHERS)]
    for key in keys:
        server.keys.put(key)
    server.keys.keep_only({key.metadata.uid for key in keys}, version=1)
    return server


async def seen_by(whole, *, is_tenant):
    """The answer as it is sent, and the snapshot that a command makes of it."""
    server = server_of(
        whole.state,
        whole.cycle_over(whole.state.scratch_copy()).queue,
        lambda: list(team_reports(whole.state)),
    )
    sent = await server.answer(f"key-{OWN}")
    answer = msgspec.json.decode(sent, type=Answer)
    readable = [OWN] if is_tenant else [OWN, *OTHERS]

    def list_pods(namespace, node):
        inside = (each for each in whole.pods if each.metadata.namespace == namespace)
        return [each for each in inside if node in ("", each.spec.node_name)]

    return sent, PartialSnapshot(
        whole.settings,
        [],
        list_pods(OWN, ""),
        teams=None if is_tenant else whole.teams,
        namespaces=() if is_tenant else whole.namespaces,
        only_namespace=OWN if is_tenant else None,
        answer=answer,
        names={alias_of(f"key-{name}"): name for name in readable} | answer.own.names,
        keys={name: f"key-{name}" for name in readable},
        listed={OWN},
        list_pods=None if is_tenant else list_pods,
    )


async def test_a_tenant_sees_true_positions_in_the_queue_and_only_its_own_names():
    behind_others = 0
    for seed in range(20):
        whole = Fleet(seed).snapshot()
        for number, namespace in enumerate(OTHERS):
            written = within(namespace, pod("secret", 1, priority=9))
            ahead = slim(jsonpatch.apply_patch(written, prepare_pod(written, whole.settings).patch))
            ahead.metadata.uid = f"secret-{number}"
            whole.pods.insert(0, ahead)
        sent, own = await seen_by(whole, is_tenant=True)
        assert b"secret" not in sent, seed
        expected, seen = queue_of(whole, OWN), queue_of(own)
        assert [(entry.position, entry.name) for entry in seen.entries] == [
            (entry.position, entry.name) for entry in expected.entries
        ], seed
        assert seen.length == expected.length, seed
        behind_others += any(entry.position > 1 for entry in seen.entries)
    assert behind_others > 5


async def test_a_tenant_gets_the_same_figures_and_causes_and_no_other_name():
    for seed in range(120):
        whole = Fleet(seed).snapshot()
        sent, own = await seen_by(whole, is_tenant=True)
        status, told = status_of(own), explanation_of(own, whole.pods[-1])
        assert b"secret" not in sent, seed
        assert b"?" not in msgspec.json.encode([status, told]), seed

        expected = status_of(whole, namespace=OWN)
        expected.teams = [
            msgspec.structs.replace(each, namespaces=[OWN]) for each in expected.teams
        ]
        for each in (*status.nodes, *expected.nodes):
            for card in each.cards:
                card.pods.sort(key=lambda holder: holder.name)
        assert status == expected, seed
        # It cannot know whether another namespace's pod would fit elsewhere.
        remedies = explanation_of(whole, whole.pods[-1]).waiting.remedies
        assert [each for each in told.waiting.remedies if not each.startswith("Move")] == [
            each for each in remedies if not each.startswith("Move")
        ], seed


async def test_an_operator_gets_the_same_answers_without_listing_every_pod():
    moves = 0
    for seed in range(120):
        whole = Fleet(seed).snapshot()
        _, partial = await seen_by(whole, is_tenant=False)
        told, expected = (explanation_of(each, whole.pods[-1]) for each in (partial, whole))
        for card in (*told.waiting.nearest, *expected.waiting.nearest):
            card.pods.sort(key=lambda holder: holder.name)
        assert told == expected, seed
        plans = [
            [described(now, each) for each in DefragPlanner(now).stages(None, most_moves=5)]
            for now in (partial, whole)
        ]
        assert plans[0] == plans[1], seed
        moves += len(plans[0])
    assert moves > 20


async def test_it_is_given_only_for_a_namespaces_key():
    state = Fleet(0).snapshot().state
    server = server_of(state, Queue(state))
    for wrong in ("", OWN, f"uid-{OWN}", alias_of(f"key-{OWN}")):
        with pytest.raises(InputError, match="no namespace with this key"):
            await server.answer(wrong)


async def test_the_uids_of_the_namespaces_do_not_tell_whose_pods_the_digest_has():
    whole = Fleet(0).snapshot()
    sent, _ = await seen_by(whole, is_tenant=True)
    assert alias_of(f"key-{OTHERS[0]}").encode() in sent
    assert whole.namespaces
    for namespace in whole.namespaces:
        assert alias_of(namespace.metadata.uid).encode() not in sent


async def test_a_new_key_replaces_the_old_one_at_once(monkeypatch):
    state = Fleet(0).snapshot().state
    monkeypatch.setattr(state.clock, "monotonic_s", iter([0, 0, 1, *[2] * 99]).__next__)
    server = server_of(state, Queue(state))
    await server.answer(f"key-{OWN}")
    server.keys.delete(Object(Metadata("kube-root-ca.crt", OWN, f"key-{OWN}")))
    server.keys.put(Object(Metadata("kube-root-ca.crt", OWN, "new")))
    assert alias_of("new").encode() in await server.answer("new")
    with pytest.raises(InputError):
        await server.answer(f"key-{OWN}")


async def test_many_who_ask_at_once_share_one_digest(monkeypatch):
    state, walks = Fleet(1).snapshot().state, []
    on_node = state.ledger.allocations_on
    monkeypatch.setattr(state.clock, "monotonic_s", iter([0, 0, 1, *[2] * 999]).__next__)
    monkeypatch.setattr(
        state.ledger, "allocations_on", lambda name: walks.append(name) or on_node(name)
    )
    server = server_of(state, Queue(state))
    answers = await asyncio.gather(*(server.answer(f"key-{OWN}") for _ in range(20)))
    assert len(set(answers)) == 1
    assert sorted(walks) == sorted(state.ledger.hosts)


@in_virtual_time
async def test_room_that_is_held_for_a_preemptor_is_neither_free_nor_granted():
    sim = Simulation(node("gpu", cards()))
    sim.grace_s = 60
    await sim.after(team("a", allowing(1)), team("b", allowing(0, 1)), pod("b-borrower", "6Gi"))
    await sim.after(pod("a-owner", "12Gi"))
    report = status_of(sim.snapshot())
    (card,) = report.nodes[0].cards
    assert (card.granted_mib, card.kept_mib, card.free_mib) == (6144, 10240, 0)
    assert [(each.purpose, each.pod) for each in card.kept] == [("preemption", "a/a-owner")]
    assert (report.total.kept_mib, report.largest_free_share_mib) == (10240, 0)
    assert status_of(sim.snapshot(), namespace="b").nodes[0].cards[0].kept[0].pod is None

    await sim.after(pod("c-small", "5Gi"))
    assert sim.explain("c-small").waiting.reason_codes == ["RoomIsReserved"]
