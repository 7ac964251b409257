"""`gpudeck resize`."""

import asyncio
from typing import Annotated

from cyclopts import Parameter

from gpudeck.cli import output
from gpudeck.cli.options import AS_KUBECTL, POSITIVE, Connection, Namespace, Output
from gpudeck.dialects import native
from gpudeck.model.errors import InputError, UnreadableRecord
from gpudeck.model.quantities import format_mib
from gpudeck.operations.resize import Resized, resize_share


def resize(
    pod: str,
    /,
    *,
    memory: str,
    container: Annotated[str | None, Parameter(name=("--container", "-c"))] = None,
    timeout_seconds: Annotated[int, POSITIVE] = 300,
    namespace: Namespace = None,
    output_format: Output = None,
    connection: Connection = AS_KUBECTL,
) -> None:
    """Grow or shrink a running share on its own card, with no restart.

    Args:
        pod: Its name, or NAMESPACE/NAME.
        memory: The new size, such as 8Gi.
        container: Which one, if several have shares.
        timeout_seconds: How long to wait for it.
        namespace: Its namespace, instead of the context's.
    """
    memory_mib, (prefix, _, name) = native.memory_mib(memory, "--memory"), pod.rpartition("/")

    async def ask() -> Resized:
        async with connection.client() as client:
            own = prefix if prefix not in ("", "pod", "pods", "po") else namespace
            own = own or (await client.credentials.current()).namespace
            return await resize_share(
                client,
                own,
                name,
                container,
                memory_mib,
                timeout_s=timeout_seconds,
                report=output.progress,
            )

    try:
        done = asyncio.run(ask())
    except UnreadableRecord as error:
        raise InputError(str(error)) from None
    if not output.dumped(done, output_format):
        size = format_mib(done.memory_mib)
        output.show(f"Container {done.container} of {done.namespace}/{done.name} has {size}.")
