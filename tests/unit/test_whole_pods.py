"""Room is made, exactly, for pods that have volumes, ports, other resources and affinity."""

from collections import Counter

import pytest

from tests.builders import allowing, cards, gang, gpus, names, node, pod, team
from tests.unit.simulation import Simulation
from tests.unit.virtual_time import in_virtual_time
from tests.whole_pods import (
    HOSTNAME,
    REQUIRED,
    ZONE,
    asking,
    attach_limit,
    beside,
    bound_claim,
    kept_apart,
    mounting,
    spread_over,
    unbound_claim,
)

NIC = "rdma/hca"
OWNER_AND_BORROWER = team("own", allowing(64)), team("lent", allowing(0, 64))
ONE_CARD = asking(1, cpu=2)


def on(name):
    return {"nodeSelector": {HOSTNAME: name}}


def zoned(*zones, count=1, **fields):
    """One node for each letter, named for its zone and its position."""
    return [
        node(f"{zone}{number}", cards(count=count), labels={ZONE: zone}, **fields)
        for number, zone in enumerate(zones)
    ]


def replicas(name, count, container=ONE_CARD, **spec):
    owner = {"kind": "ReplicaSet", "name": name, "uid": name, "controller": True}
    pods = [pod(f"{name}-{number}", container, **spec) for number in range(count)]
    return [made | {"metadata": made["metadata"] | {"ownerReferences": [owner]}} for made in pods]


def replace_victims(sim):
    """Each victim comes back, as a controller's pod does."""

    def replace(victim):
        old = sim.manifests[victim.metadata.name]
        name = f"{victim.metadata.name}r"
        spec = {key: old["spec"][key] for key in ("nodeSelector",) if key in old["spec"]}
        limits = old["spec"]["containers"][0]["resources"]["limits"]
        wanted = {key: limits[key] for key in limits if key != "gpudeck.io/slot"}
        sim.apply(pod(name, wanted, **spec))

    sim.on_evict = replace


def nodes_of(sim, pods):
    return [sim.pods[name].spec.node_name for name in sorted(names(pods))]


@pytest.mark.parametrize("cpu", [1, 8], ids=["CPU is free", "CPU is full"])
@pytest.mark.parametrize(
    ("container", "spec"),
    [(asking(1, cpu=8), kept_apart("web")), (asking(1, cpu=8, host_port=80), {})],
    ids=["anti-affinity", "host port"],
)
@in_virtual_time
async def test_replicas_that_keep_apart_cost_one_eviction_each(cpu, container, spec):
    sim = Simulation(gpus(8, 4, cpu=32))
    await sim.after(*replicas("a-low", 32, asking(1, cpu=cpu)))
    replace_victims(sim)
    web = replicas("a-web", 8, container, priority=10, **spec)
    assert names(web) <= await sim.after(*web, seconds=30)
    assert len(sim.evicted) == 8


@pytest.mark.parametrize("as_gang", [False, True])
@in_virtual_time
async def test_spread_replicas_get_room_in_every_zone(as_gang):
    sim = Simulation(*zoned("a", "b", "c", count=4))
    await sim.after(*OWNER_AND_BORROWER, *replicas("lent-x", 12))
    replace_victims(sim)
    # The pods that are planned for one zone come to kube-scheduler first.
    sim.scheduling_order = lambda pod: pod.metadata.name[-1] not in "036"
    spec = spread_over("web", ZONE)
    web = gang("own-web", 9, ONE_CARD, **spec) if as_gang else replicas("own-web", 9, **spec)
    assert names(web) <= await sim.after(*web, seconds=30)
    assert Counter(nodes_of(sim, web)) == {"a0": 3, "b1": 3, "c2": 3}
    assert len(sim.evicted) == 9


@in_virtual_time
async def test_nobody_is_evicted_for_a_gang_that_lacks_a_network_card():
    sim = Simulation(*zoned("a", "a", count=2, resources={NIC: 1}))
    await sim.after(*replicas("a-low", 2, **on("a0")))
    await sim.after(*replicas("a-top", 2, priority=99, **on("a1")))
    replace_victims(sim)
    members = gang("a-job", 2, asking(1, **{NIC: 1}), priority=10)
    assert names(members).isdisjoint(await sim.after(*members, seconds=90))
    assert not sim.evicted
    sim.delete("a-top-0")
    assert names(members) <= await sim.after()
    assert len(sim.evicted) == 1


@pytest.mark.parametrize("as_gang", [False, True])
@in_virtual_time
async def test_a_guarantee_is_reclaimed_where_the_volume_is(as_gang):
    sim = Simulation(*zoned("a", "b", "c", count=2, cpu=8))
    await sim.after(*OWNER_AND_BORROWER, *replicas("lent-x", 6, asking(1, cpu=4)))
    in_zone = [name for name, running in sim.pods.items() if running.spec.node_name == "b1"]
    spec = mounting("own-models")
    pods = gang("own-x", 2, ONE_CARD, **spec) if as_gang else replicas("own-x", 2, **spec)
    assert names(pods) <= await sim.after(*bound_claim("own-models", zone="b"), *pods)
    assert sorted(sim.evicted) == sorted(in_zone)


@pytest.mark.parametrize(
    ("held", "wanted"),
    [
        ((asking(1, **{NIC: 1}), {}), (asking(1, **{NIC: 1}), {})),
        ((asking(1, **{"hugepages-2Mi": "1Gi"}), {}), (asking(1, **{"hugepages-2Mi": "1Gi"}), {})),
        ((asking(1, host_port=80), {}), (asking(1, host_port=80), {})),
        ((ONE_CARD, mounting("lent-disk")), (ONE_CARD, mounting("own-disk"))),
    ],
    ids=["network card", "huge pages", "host port", "attach limit"],
)
@pytest.mark.parametrize("others", [2, 3], ids=["a card is free", "no card is free"])
@in_virtual_time
async def test_the_one_borrower_that_has_what_the_pod_needs_goes(held, wanted, others):
    sim = Simulation(*zoned("a", count=4, resources={NIC: 1, "hugepages-2Mi": "1Gi"}))
    storage = *bound_claim("lent-disk"), *bound_claim("own-disk"), attach_limit("a0", 1)
    holder = pod("lent-holder", held[0], **held[1])
    await sim.after(*OWNER_AND_BORROWER, *storage, *replicas("lent-x", others), holder)
    assert "own-pod" in await sim.after(pod("own-pod", wanted[0], **wanted[1]))
    assert sim.evicted == ["lent-holder"]


@in_virtual_time
async def test_a_borrower_cannot_keep_a_team_out_of_a_zone_by_anti_affinity():
    sim = Simulation(node("small", cards("4Gi"), labels={ZONE: "a"}), *zoned("a"))
    everybody = {"labelSelector": {}, "namespaceSelector": {}, "topologyKey": ZONE}
    affinity = {"podAntiAffinity": {REQUIRED: [everybody]}}
    await sim.after(*OWNER_AND_BORROWER, pod("lent-x", "1Gi", affinity=affinity, **on("small")))
    assert await sim.after(pod("own-pod", "8Gi")) == {"own-pod"}


@pytest.mark.parametrize(("borrowers_cpu", "victims"), [(1, 2), (4, 1)])
@in_virtual_time
async def test_a_guarantee_is_met_where_a_lower_pod_without_cards_has_the_cpu(
    borrowers_cpu, victims
):
    sim = Simulation(*zoned("a", cpu=8))
    await sim.after(*OWNER_AND_BORROWER, pod("lent-x", asking(1, cpu=borrowers_cpu), priority=5))
    await sim.after(pod("web-batch", asking(None, cpu=8 - borrowers_cpu), nodeName="a0"))
    assert "own-pod" in await sim.after(pod("own-pod", asking(1, cpu=4), priority=10))
    assert sorted(sim.evicted) == ["lent-x", "web-batch"][:victims]


@in_virtual_time
async def test_the_user_of_an_exclusive_volume_is_preempted_wherever_it_is():
    sim = Simulation(*zoned("a", "a"))
    claim = bound_claim("a-disk", mode="ReadWriteOncePod")
    await sim.after(*claim, pod("a-old", 1, **mounting("a-disk"), **on("a0")))
    new = pod("a-new", 1, priority=10, **mounting("a-disk"), **on("a1"))
    assert await sim.after(new) == {"a-new"}


@in_virtual_time
async def test_one_of_the_pods_that_affinity_requires_is_spared():
    sim = Simulation(*zoned("a", "b", count=2))
    await sim.after(pod("a-cache", 1, labels={"app": "cache"}, **on("a0")))
    await sim.after(*replicas("a-other", 3, priority=1))
    assert "a-new" in await sim.after(pod("a-new", 1, priority=10, **beside("cache")))
    assert len(sim.evicted) == 1
    assert sim.pods["a-new"].spec.node_name == sim.pods["a-cache"].spec.node_name


@in_virtual_time
async def test_workers_that_follow_their_leader_get_room_in_one_zone():
    sim = Simulation(*zoned("a", "b", "b", "b"))
    await sim.after(*OWNER_AND_BORROWER, *replicas("lent-x", 4))
    *workers, _ = gang("own-job", 3, asking(1, cpu=4), **beside("head", ZONE))
    head = gang("own-job", 3, ONE_CARD, labels={"app": "head"})[-1]
    assert names([*workers, head]) <= await sim.after(*workers, head, seconds=20)
    assert len(sim.evicted) == 3


@in_virtual_time
async def test_a_victim_is_spared_if_a_later_one_frees_enough_for_the_whole_gang():
    sim = Simulation(node("one", cards()), node("two", cards(count=2)))
    await sim.after(pod("a-small", 1, **on("one")), pod("a-large", 2))
    members = gang("a-job", 2, 1, priority=10)
    assert await sim.after(*members) == {"a-small", *names(members)}


@in_virtual_time
async def test_a_later_pod_does_not_take_the_port_of_a_pod_that_awaits_its_victim():
    sim = Simulation(gpus(1, 3))
    sim.grace_s = 20
    await sim.after(pod("a-low", 2))
    await sim.after(pod("a-high", asking(2, host_port=80), priority=10), seconds=3)
    # The victim's cards are enough for the preemptor, and the third card is free for others.
    running = await sim.after(pod("a-later", asking(1, host_port=80)), seconds=30)
    assert running == {"a-high"}


@in_virtual_time
async def test_a_pod_without_cards_waits_while_its_cpu_is_kept_for_a_preemptor():
    sim = Simulation(gpus(1, cpu=8), takeCpuPods=True)
    sim.grace_s = 20
    await sim.after(pod("a-low", asking(1, cpu=1)))
    await sim.after(pod("a-high", asking(1, cpu=6), priority=10), seconds=3)
    plain = pod("a-plain", asking(None, cpu=4), schedulerName="gpudeck-cpu")
    assert await sim.after(plain, seconds=3) == {"a-low"}
    sim.pods["a-high"].metadata.deletion_timestamp = "2999-01-01T00:00:00Z"
    sim.state.pods.put(sim.pods["a-high"])
    assert "a-plain" in await sim.after(seconds=3)


@in_virtual_time
async def test_room_is_gathered_for_a_pod_with_a_volume_that_also_lacks_cpu():
    sim = Simulation(*zoned("a", count=2, cpu=8), reserveAfterSeconds=20)
    small = replicas("a-small", 3, asking(1, cpu=4))
    await sim.after(*small[:2])
    large = pod("a-large", asking(2, cpu=8), **mounting("a-disk"))
    await sim.after(*bound_claim("a-disk", zone="a"), large, small[2], seconds=25)
    sim.delete("a-small-0")
    assert await sim.after() == {"a-small-1"}
    sim.delete("a-small-1")
    assert await sim.after() == {"a-large"}


@pytest.mark.parametrize("as_gang", [False, True])
@in_virtual_time
async def test_a_plan_that_failed_for_an_unknown_rule_is_not_tried_again(as_gang):
    sim = Simulation(*zoned("a", "b", count=2, cpu=8))
    await sim.after(*OWNER_AND_BORROWER, *replicas("lent-x", 4, asking(1, cpu=4)))
    replace_victims(sim)
    sim.suits = lambda pod, node: pod.metadata.namespace == "lent"
    spec = mounting("own-new")
    pods = gang("own-x", 2, ONE_CARD, **spec) if as_gang else replicas("own-x", 2, **spec)
    await sim.after(unbound_claim("own-new"), *pods, seconds=300)
    sim.lead()
    assert len(await sim.after(seconds=300)) == 4
    assert len(sim.evicted) <= 4
    assert not [name for name in sim.evicted if name.endswith("r")]
    assert "PreemptionFailed" in {reason for _, reason, _ in sim.events}


@in_virtual_time
async def test_after_a_failed_plan_the_pod_gets_its_guarantee_on_another_node():
    sim = Simulation(*zoned("a", "b", cpu=4))
    await sim.after(*OWNER_AND_BORROWER, *replicas("lent-x", 2, asking(1, cpu=4)))
    replace_victims(sim)
    sim.suits = lambda pod, node: pod.metadata.namespace == "lent" or node == "b1"
    waiter = pod("own-x", ONE_CARD, **mounting("own-new"))
    assert "own-x" in await sim.after(unbound_claim("own-new"), waiter, seconds=120)
    assert len(sim.evicted) == 2


@in_virtual_time
async def test_an_outage_of_kube_scheduler_does_not_cost_a_pod_its_only_node():
    sim = Simulation(*zoned("a", cpu=4))
    await sim.after(*OWNER_AND_BORROWER, pod("lent-x", asking(1, cpu=4)))
    replace_victims(sim)
    sim.grace_s = 5
    await sim.after(pod("own-x", ONE_CARD), seconds=3)
    sim.delayed = {"own-x"}
    assert await sim.after(seconds=70) == {"lent-xr"}
    sim.delayed = set()
    assert await sim.after(seconds=60) == {"own-x"}


@in_virtual_time
async def test_a_node_that_kube_scheduler_has_offered_comes_before_an_unknown_one():
    sim = Simulation(*zoned("a", "b", cpu=4))
    await sim.after(
        pod("a-full", asking(1, cpu=4), **on("a0")), pod("a-light", 1, priority=1, **on("b1"))
    )
    sim.suits = lambda pod, node: node == "b1"
    waiter = pod("a-new", ONE_CARD, priority=10, **mounting("a-new"))
    assert await sim.after(unbound_claim("a-new"), waiter) == {"a-full", "a-new"}


@pytest.mark.parametrize("as_gang", [False, True])
@in_virtual_time
async def test_the_room_is_kept_while_the_victims_volume_detaches(as_gang):
    sim = Simulation(*zoned("a", count=2))
    await sim.after(*OWNER_AND_BORROWER, *replicas("lent-x", 2))
    replace_victims(sim)
    sim.grace_s = 5
    pods = gang("own-x", 2, ONE_CARD) if as_gang else replicas("own-x", 2)
    await sim.after(*pods, seconds=3)
    sim.suits = lambda pod, node: pod.metadata.namespace == "lent"
    assert not await sim.after(seconds=25)
    sim.suits = lambda pod, node: True
    sim.delete()
    assert await sim.after(seconds=25) == names(pods)
    assert len(sim.evicted) == 2
