"""Writing whole objects, as `kubectl apply` would."""

import re
from typing import Any

from gpudeck.kube.client import Client

Json = dict[str, Any]


def collection_of(written: Json) -> str:
    """A namespaced object has to name its namespace."""
    version, namespace = written["apiVersion"], written["metadata"].get("namespace")
    plural = re.sub("y$", "ie", re.sub("s$", "se", written["kind"].lower())) + "s"
    group = f"/apis/{version}" if "/" in version else f"/api/{version}"
    return f"{group}/namespaces/{namespace}/{plural}" if namespace else f"{group}/{plural}"


async def apply(client: Client, written: Json) -> None:
    await client.apply(f"{collection_of(written)}/{written['metadata']['name']}", written)
