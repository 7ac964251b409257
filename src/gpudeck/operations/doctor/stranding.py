"""Finds idle cards that no pod can use, because their node has run out of CPU or memory."""

from collections.abc import AsyncIterator
from statistics import median_low

from gpudeck.model.quantities import format_mib
from gpudeck.model.requests import Request
from gpudeck.model.wording import counted
from gpudeck.operations.doctor.findings import Context, Finding
from gpudeck.placement.needs import PodNeeds

_FEWER_REQUESTS = "have its GPU pods request less, or use machines with more for each card"


async def stranded_cards(context: Context) -> AsyncIterator[Finding]:
    """A card is stranded if its node lacks the median request of the cluster's GPU pods."""
    ledger = context.state.ledger
    table = context.state.ledger.table
    tenants = [allocation for allocation in ledger.allocations.values() if allocation.charges]
    if not tenants:
        return
    usual = PodNeeds(
        Request((), ()),
        median_low(tenant.cpu_milli for tenant in tenants),
        median_low(tenant.memory_mib for tenant in tenants),
    )
    idle = (table.idle & table.in_service).sum(axis=0)
    shortages = table.shortages(usual)
    for name in sorted(table.names_of((shortages["cpu"] | shortages["memory"]) & (idle > 0))):
        column = table.columns[name]
        others = {key for key, held in ledger.allocations_on(name).items() if not held.charges}
        room = ledger.room(name, without=others)
        if shortages["cpu"][column]:
            lack = f"the {usual.cpu_milli / 1000:g} CPUs"
            is_others_doing = room.cpu_milli >= usual.cpu_milli
        else:
            lack = f"the {format_mib(usual.memory_mib)} of memory"
            is_others_doing = room.memory_mib >= usual.memory_mib
        yield Finding(
            f"{counted(int(idle[column]), 'idle card')} stranded: the node lacks {lack} that "
            "a usual GPU pod requests",
            _keep_others_off(context) if is_others_doing else _FEWER_REQUESTS,
            name,
            is_warning=True,
        )


def _keep_others_off(context: Context) -> str:
    taint = "taint the GPU nodes and name the taint in toleratedTaints"
    way = taint if context.settings.take_cpu_pods else f"set takeCpuPods=true, or {taint}"
    return f"pods that want no card have taken it; {way}"
