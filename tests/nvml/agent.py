"""The agent's way from NVML to an inventory, with no cluster."""

from gpudeck.agent.hardware.foreign import foreign_mib
from gpudeck.agent.hardware.health import Health
from gpudeck.agent.hardware.nvml import NvmlSource
from gpudeck.agent.hardware.polling import Poller
from gpudeck.model.cards import Inventory


class Agent:
    def __init__(self, published=None, **options):
        self.surveyor = Poller(NvmlSource(), timeout_s=2)
        self.health = Health(published or Inventory.of(()), **options)

    async def check(self, times=1, held=frozenset()):
        for _ in range(times):
            poll = await self.surveyor.poll()
            foreign = {each.uuid: foreign_mib(each, lambda pid: False, 0) for each in poll.readings}
            inventory = self.health.check(poll, foreign, held)
        return inventory

    async def faults(self, times=1, **options):
        return [card.fault for card in (await self.check(times, **options)).cards]
