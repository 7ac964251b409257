import asyncio

import pytest

from tests.builders import MEMORY, budget, cards, deployment, node, pod
from tests.waiting import eventually

SLOW = {"finalizers": ["example.com/slow"]}
pytestmark = pytest.mark.usefixtures("priorities")


async def names(lab):
    return sorted(each.name for each in await lab.pods())


async def explained(lab, name):
    return (await lab.gpudeck("explain", f"{lab.namespace}/{name}")).out


@pytest.mark.tour
async def test_two_pods_of_one_card_go_and_their_replacements_cannot_take_the_room(lab):
    await lab.add_nodes(node("gpu", cards(count=2)))
    await lab.create(deployment(pod("low", "8Gi"), replicas=4))
    before = await lab.settled(running=4)
    for each in before:
        await lab.patch(each.name, {"metadata": SLOW})
    await lab.create(pod("urgent", "12Gi", priorityClassName="high"))

    async def victims():
        going = [each for each in await lab.pods() if "deletionTimestamp" in each["metadata"]]
        return going if len(going) == 2 else None

    first, second = await eventually(victims)
    assert first.indexes == second.indexes
    await lab.patch(first.name, {"metadata": {"finalizers": None}})
    # 8 GiB of the card are now free, and two replacements want them.
    await lab.settled(running=3, waiting=3)
    await lab.create(pod("witness", "8Gi"))
    await lab.waiting("witness", "no card has 8 GiB free")
    assert "room is being made for it on gpu" in await explained(lab, "urgent")
    await lab.patch(second.name, {"metadata": {"finalizers": None}})
    assert (await lab.running("urgent")).indexes == first.indexes
    await lab.settled(running=3, waiting=3)
    where = f"card {first.indexes[0]} of gpu"
    news = f"Preempted by {lab.namespace}/urgent, of priority 100, which needs room on {where}."
    assert await lab.events("Preempted", lab.namespace, at_least=2) == [news] * 2
    (own,) = await lab.events("Preempting", lab.namespace, at_least=1)
    assert all(each in own for each in (where, first.name, second.name))


async def test_a_budget_forbids_it_until_it_is_eased_and_never_means_never(lab):
    await lab.add_nodes(node("gpu", cards()))
    await lab.create(deployment(pod("low", "8Gi"), replicas=2), budget("low", minAvailable=1))
    before = {each.name for each in await lab.settled(running=2)}
    await lab.budget_allows("low", 1)
    await lab.create(
        pod("urgent", 1, priorityClassName="high"), pod("polite", "8Gi", priorityClassName="polite")
    )
    await lab.settled(running=2, waiting=2)
    assert f"Ease the disruption budget {lab.namespace}/low" in await explained(lab, "urgent")
    assert "it has preemptionPolicy: Never" in await explained(lab, "polite")
    assert before < set(await names(lab))
    assert not [path for path in lab.relay.writes_to_pods() if path.endswith("/eviction")]
    await lab.kubectl("delete", "poddisruptionbudget", "low")
    await lab.running("urgent")


async def test_two_preemptors_under_one_budget_evict_nobody_in_vain(lab):
    await lab.add_nodes(node("gpu", cards(count=2)))
    await lab.create(deployment(pod("low", "8Gi"), replicas=4), budget("low", minAvailable=1))
    before = {each.name for each in await lab.settled(running=4)}
    await lab.budget_allows("low", 3)
    await lab.create(*(pod(name, 1, priorityClassName="high") for name in ("one", "other")))

    async def has_one_run():
        return any(each.node for each in await lab.pods() if each.name in ("one", "other"))

    await eventually(has_one_run)
    await lab.settled(running=3, waiting=3)
    await lab.budget_allows("low", 1)
    assert len(before & set(await names(lab))) == 2


@pytest.mark.settings(disruptionBudgets="best-effort")
async def test_with_best_effort_a_budget_is_broken_only_where_nothing_else_helps(lab):
    await lab.add_nodes(node("gpu", cards(count=2)))
    await lab.create(
        deployment(pod("kept", 1)),
        budget("kept", maxUnavailable=0),
        pod("middle", 1, priorityClassName="middle"),
    )
    (kept,) = (each.name for each in await lab.settled(running=2) if each.name != "middle")
    await lab.budget_allows("kept", 0)
    await lab.patch(kept, {"metadata": SLOW})
    await lab.place(pod("first", 1, priorityClassName="high"))
    assert await names(lab) == ["first", kept]
    await lab.create(pod("second", 1, priorityClassName="high"))

    async def is_told():
        return "within the disruption budgets" in str(await lab.events("Preempted", lab.namespace))

    await eventually(is_told)
    conditions = (await lab.pod(kept))["status"]["conditions"]
    assert "PreemptionByScheduler" in [each.get("reason") for each in conditions]
    assert "room is being made for it" in await explained(lab, "second")
    await lab.patch(kept, {"metadata": {"finalizers": None}})
    await lab.running("second")


async def test_kube_schedulers_victims_are_corrected_to_free_the_cards_too(lab):
    await lab.add_nodes(node("gpu", cards(), cpu=8), node("no-cards", cpu=8))
    await lab.place(pod("holder", {MEMORY: "16Gi", "cpu": 4}))
    # Of equals kube-scheduler takes the latest, which holds no card.
    await asyncio.sleep(1.1)
    await lab.place(pod("bystander", {"cpu": 4}, nodeName="gpu"))
    await lab.place(pod("elsewhere", {"cpu": 8}, nodeName="no-cards"))
    await lab.place(pod("urgent", {MEMORY: "8Gi", "cpu": 4}, priorityClassName="high"))
    assert await names(lab) == ["bystander", "elsewhere", "urgent"]


async def test_nobody_is_evicted_for_cpu_where_the_cards_cannot_be_freed(lab):
    await lab.add_nodes(node("gpu", cards(), cpu=8))
    await lab.place(pod("holder", "16Gi", priorityClassName="top"))
    await lab.place(pod("bystander", {"cpu": 8}))
    await lab.create(pod("urgent", {MEMORY: "8Gi", "cpu": 4}, priorityClassName="high"))
    await lab.waiting("urgent", "Insufficient cpu")
    assert await names(lab) == ["bystander", "holder", "urgent"]


async def test_a_quota_counts_the_memory_of_all_of_a_pods_cards(lab):
    await lab.add_nodes(node("gpu", cards(count=2)))
    await lab.kubectl("create", "quota", "gpu", f"--hard=requests.{MEMORY}=6Gi")

    async def is_counted():
        return "0/6Gi" in (await lab.kubectl("get", "quota")).out

    await eventually(is_counted)
    per_card = {"nvidia.com/gpu": 2, "nvidia.com/gpumem": 2048}
    pods = pod("native", "4Gi", options={"split": "2"}), pod("hami", per_card)
    results = await asyncio.gather(*map(lab.create, pods), return_exceptions=True)
    assert ["exceeded quota" in str(each) for each in results].count(True) == 1
    (only,) = await lab.settled(running=1)
    assert only.shares == {"main": [(0, 2048), (1, 2048)]}
