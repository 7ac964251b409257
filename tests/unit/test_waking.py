"""When gpudeck writes to a waiting pod so that kube-scheduler tries the pod again."""

from tests.builders import cards, node, pod
from tests.unit.simulation import Simulation
from tests.unit.virtual_time import in_virtual_time


class WithLateWatch(Simulation):
    def delete_unheard(self, name):
        """Deletes a pod, as if kube-scheduler had retried the others before gpudeck knew of it."""
        self.delete(name)
        self._due.clear()


@in_virtual_time
async def test_a_waiting_pod_is_not_written_to_as_others_come_and_go():
    sim = Simulation(node("gpu", cards()))
    await sim.after(pod("a-holder", "10Gi"))
    await sim.after(pod("a-waiter", "8Gi"))
    assert "no card has 8 GiB free" in sim.reason("a-waiter")
    version = sim.pods["a-waiter"].metadata.resource_version
    for number in range(3):
        assert f"a-passer{number}" in await sim.after(pod(f"a-passer{number}", "1Gi"))
    sim.delete("a-passer0")
    await sim.after(seconds=300)
    assert sim.pods["a-waiter"].metadata.resource_version == version


@in_virtual_time
async def test_room_for_one_pod_wakes_one_of_many():
    sim = WithLateWatch(node("gpu", cards()))
    await sim.after(pod("a-first", 1))
    assert await sim.after(*(pod(f"a-waiter{number}", 1) for number in range(20))) == {"a-first"}
    touches_before = sim.touches
    sim.delete_unheard("a-first")
    assert await sim.after(seconds=300) == {"a-waiter0"}
    assert sim.touches - touches_before == 1
