"""Which version of an API group the server serves."""

from gpudeck.kube.client import Client
from gpudeck.kube.objects import Slim
from gpudeck.kube.paths import collection


class _Version(Slim):
    group_version: str


class _Group(Slim):
    preferred_version: _Version


async def preferred_collection(client: Client, group: str, plural: str) -> str | None:
    """The resource's path. None if its group is not installed."""
    found = await client.find(f"/apis/{group}", _Group)
    return collection(found.preferred_version.group_version, plural) if found else None
