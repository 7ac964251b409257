"""Which cards a pod gets, or why the pod waits, with the real leader in virtual time."""

import json

import pytest

from tests.builders import COMPUTE, MEMORY, cards, container, node, pod
from tests.unit.simulation import Simulation
from tests.unit.virtual_time import in_virtual_time


def granted(sim, name, field="index"):
    """Returns one field of each of the pod's shares, by container."""
    grant = json.loads(sim.pods[name].metadata.annotations["gpudeck.io/grant"])
    return {
        container_name: [share[field] for share in shares]
        for container_name, shares in grant["containers"].items()
    }


@pytest.mark.parametrize("sizes", [("2Gi", "6Gi"), ("6Gi", "2Gi")])
@in_virtual_time
async def test_a_pod_gets_the_card_that_is_large_enough(sizes):
    sim = Simulation(node("gpu", *map(cards, sizes)))
    assert await sim.after(pod("a-five", "5Gi"), pod("a-seven", "7Gi")) == {"a-five"}
    assert granted(sim, "a-five") == {"main": [sizes.index("6Gi")]}
    assert "no single card is large enough for 7 GiB: the largest has 6 GiB" in sim.reason(
        "a-seven"
    )


@in_virtual_time
async def test_models_are_required_preferred_or_unknown():
    models = "Tesla P100-PCIE-16GB", "Tesla V100-PCIE-16GB"
    sim = Simulation(node("gpu", *(cards(model=model) for model in models)))
    await sim.after(pod("a-likes", "10Gi", options={"prefer-models": "V100"}))
    await sim.after(pod("a-needs", "10Gi", options={"models": "V100"}))
    await sim.after(pod("a-settles", "10Gi", options={"prefer-models": "V100"}))
    running = await sim.after(pod("a-unknown", "1Gi", options={"models": "H100"}))
    assert {name: granted(sim, name)["main"] for name in running} == {
        "a-likes": [1],
        "a-settles": [0],
    }
    assert "no card has 10 GiB free" in sim.reason("a-needs")
    assert f"the cluster has {', '.join(models)}" in sim.reason("a-unknown")


@in_virtual_time
async def test_pods_that_cannot_share_get_a_card_each():
    sim = Simulation(node("gpu", cards("8Gi", 4)))
    running = await sim.after(*(pod(f"a-seven{number}", "7Gi") for number in range(4)))
    assert sorted(granted(sim, name)["main"] for name in running) == [[0], [1], [2], [3]]


@in_virtual_time
async def test_compute_is_never_promised_past_100_percent():
    sim = Simulation(node("gpu", cards()))
    for name, percent in (("a-first", 60), ("a-second", 50), ("a-third", 40)):
        running = await sim.after(pod(name, {MEMORY: "1Gi", COMPUTE: percent}))
    assert running == {"a-first", "a-third"}
    assert granted(sim, "a-third", "computePercent") == {"main": [40]}
    assert "no card with 1 GiB free has 50% compute free" in sim.reason("a-second")


@in_virtual_time
async def test_init_containers_are_charged_at_their_peak_also_by_a_new_leader():
    sim = Simulation(node("gpu", cards()))
    steps = [container(f"step-{number}", "10Gi") for number in range(3)]
    await sim.after(pod("a-staged", "4Gi", init=steps))
    sim.lead()
    await sim.after(pod("a-rest", "6Gi"))
    assert await sim.after(pod("a-more", "1Mi")) == {"a-staged", "a-rest"}
    assert "no card has 1 MiB free" in sim.reason("a-more")


@in_virtual_time
async def test_containers_that_want_one_card_get_it_or_wait():
    sim = Simulation(node("gpu", cards(count=2)))
    await sim.after(*(pod(f"a-filler{index}", "8Gi", options={"cards": index}) for index in "01"))
    pair = container("left", "6Gi"), container("right", "6Gi")
    await sim.after(pod("a-together", *pair, options={"same-card": "true"}))
    assert "no card has 12 GiB free" in sim.reason("a-together")
    sim.delete("a-filler1")
    assert await sim.after() == {"a-filler0", "a-together"}
    assert granted(sim, "a-together") == {"left": [1], "right": [1]}
    assert granted(sim, "a-together", "memoryMiB") == {"left": [6144], "right": [6144]}
