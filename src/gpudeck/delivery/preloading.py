"""Which containers load the limiter. Their Binding decides that, by naming the library or not.

The library is a key of a ConfigMap in the pod's namespace, which the webhook mounts in every
container that has a share. A container whose /etc/ld.so.preload stays empty loads nothing.
"""

from collections.abc import Iterable, Set

from gpudeck.delivery.enforcement import needs_limit
from gpudeck.delivery.variables import CARD_UUIDS, PRELOAD, field_path, value_annotation
from gpudeck.kube.objects import Container, Pod
from gpudeck.model.grants import Grant
from gpudeck.model.requests import Request

CONFIG_MAP = "gpudeck-limiter"
MOUNTED_AT = "/.gpudeck"
# The pods of release 0.1 brought their limiter in an init container of this name.
OLD_INSTALLER = "gpudeck-limiter"
_FOLLOWS_RESIZE = "GPUDECK_LIMITER_FOLLOWS_RESIZE"


def library_name(architecture: str, limiter_id: str) -> str:
    return f"limiter-{architecture}-{limiter_id}.so"


def preload_annotations(
    request: Request, grant: Grant, library: str, uuids: Set[str]
) -> dict[str, str]:
    """For the containers whose shares are all on the cards of `uuids`."""
    return {
        value_annotation(ask.container, PRELOAD): f"{MOUNTED_AT}/{library}"
        for ask in request.asks
        if needs_limit(ask)
        and all(
            share.uuid in uuids and not share.whole for share in grant.containers[ask.container]
        )
    }


def libraries_in_use(pods: Iterable[Pod]) -> set[str]:
    return {
        path.rpartition("/")[2]
        for pod in pods
        for container in pod.containers
        if (path := _preloaded(pod, container.name))
    }


def has_limiter(pod: Pod, container: str) -> bool:
    return bool(_preloaded(pod, container) or _old_installer(pod))


def has_fixed_limiter(pod: Pod) -> bool:
    """Whether the pod brought a limiter of the first release, which reads its size only once."""
    installer = _old_installer(pod)
    return installer is not None and not installer.source_of(_FOLLOWS_RESIZE)


def needs_bare_uuids(pod: Pod) -> bool:
    """Whether the pod brings a limiter that would find no limit under a qualified name.

    Such a pod was admitted by a release that had no GPUDECK_CARD_UUIDS.
    """
    return _old_installer(pod) is not None and not any(
        container.source_of(CARD_UUIDS) == field_path(container.name, CARD_UUIDS)
        for container in pod.containers
    )


def _preloaded(pod: Pod, container: str) -> str:
    return pod.metadata.annotations.get(value_annotation(container, PRELOAD), "")


def _old_installer(pod: Pod) -> Container | None:
    named = (container for container in pod.spec.init_containers if container.name == OLD_INSTALLER)
    return next(named, None)
