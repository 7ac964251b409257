"""Volumes on a real control plane, whose own controller binds them."""

from gpudeck.kube.apply import collection_of
from tests.waiting import eventually
from tests.whole_pods import bound_claim


async def create_claim(lab, name, **options):
    volume, claim = bound_claim(name, namespace=lab.namespace, **options)
    await lab.apply(volume)
    await lab.create(claim | {"metadata": {"name": name}})

    async def is_bound():
        return (await lab.get(f"{collection_of(claim)}/{name}"))["status"]["phase"] == "Bound"

    await eventually(is_bound)
