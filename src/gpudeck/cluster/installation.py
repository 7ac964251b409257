"""The objects by which commands find an installed gpudeck."""

from dataclasses import dataclass

import msgspec

from gpudeck.cluster import heartbeats
from gpudeck.kube.client import Client
from gpudeck.kube.errors import ApiError
from gpudeck.kube.leases import Lease
from gpudeck.kube.objects import ConfigMap
from gpudeck.kube.paths import CONFIG_MAPS, LEASES, path_to
from gpudeck.model.errors import InputError
from gpudeck.model.settings import Settings

SETTINGS_PATH = path_to(CONFIG_MAPS, "kube-public", "gpudeck")
LEASE_NAME = "gpudeck-scheduler"
# An earlier release's kube-scheduler may have left this Lease, which `cleanup` removes.
KUBE_SCHEDULER_LEASE_NAME = "gpudeck-kube-scheduler"
PEER_URL_ANNOTATION = "gpudeck.io/peer-url"
# This annotation of the Lease tells `doctor` why the holder does not serve. It is empty otherwise.
NOT_SERVING_ANNOTATION = "gpudeck.io/not-serving"
# This annotation of the Lease tells each webhook which resources of other systems the nodes offer.
OFFERED_ANNOTATION = "gpudeck.io/offered-by-others"


@dataclass(frozen=True)
class Installed:
    namespace: str
    settings: Settings

    @property
    def heartbeats(self) -> tuple[str, type[Lease], dict[str, str]]:
        """The path, the type and the query with which to list the agents' Leases."""
        return path_to(LEASES, self.namespace), Lease, heartbeats.QUERY


async def find_installation(client: Client) -> Installed | None:
    try:
        published = await client.get(SETTINGS_PATH, ConfigMap)
        written = msgspec.json.decode(published.data.get("settings.json", "{}"), type=dict)
    except ApiError as error:
        # The chart also installs the right to read the ConfigMap, so a refusal means no gpudeck.
        if error.is_unavailable:
            return None
        raise
    except msgspec.DecodeError as error:
        raise InputError(f"the ConfigMap kube-public/gpudeck is damaged: {error}") from None
    # The installation may be newer than this command.
    settings = Settings.from_mapping(written, ignore_unknown=True)
    return Installed(published.data.get("namespace", "gpudeck"), settings)
