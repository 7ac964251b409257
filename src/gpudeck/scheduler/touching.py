"""Touching a pod gives it a new version. That wakes it, and voids any Binding sent for the old."""

import asyncio
import logging
import secrets
from collections.abc import Iterable
from http import HTTPStatus

from gpudeck.dialects.options import TOUCH_ANNOTATION
from gpudeck.kube.backoff import Backoff
from gpudeck.kube.client import Client, decode
from gpudeck.kube.errors import ApiError, KubeError
from gpudeck.kube.objects import Pod

log = logging.getLogger(__name__)

AT_ONCE = 16


async def touch(client: Client, pod: Pod) -> Pod | None:
    """The pod as it is afterwards, or None if it is gone."""
    patch = {
        "metadata": {
            "uid": pod.metadata.uid,
            "annotations": {TOUCH_ANNOTATION: secrets.token_hex(6)},
        }
    }
    try:
        # Through the status, so that gpudeck needs no right to change a pod's spec.
        return decode(await client.patch(f"{pod.path}/status", patch, timeout_s=10), Pod)
    except ApiError as error:
        is_namesake = error.status in (HTTPStatus.CONFLICT, HTTPStatus.UNPROCESSABLE_ENTITY) and (
            "uid" in str(error).lower()
        )
        if error.is_not_found or is_namesake:
            return None
        raise


async def touch_surely(client: Client, pod: Pod) -> Pod | None:
    """Keeps trying until the pod has a newer version than the one given, by anybody's write."""
    backoff = Backoff()
    while True:
        try:
            return await touch(client, pod)
        except KubeError as error:
            log.warning("cannot touch %s: %s", pod.path, error)
            await backoff.wait(error)
        try:
            now = await client.find(pod.path, Pod)
        except KubeError:
            continue
        if now is None or now.metadata.uid != pod.metadata.uid:
            return None
        if now.metadata.version > pod.metadata.version:
            return now


async def touch_all(client: Client, pods: Iterable[Pod]) -> None:
    remaining = iter(pods)

    async def work() -> None:
        for pod in remaining:
            await touch_surely(client, pod)

    async with asyncio.TaskGroup() as workers:
        for _ in range(AT_ONCE):
            workers.create_task(work())
