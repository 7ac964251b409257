"""`gpudeck migrate`."""

import json
from collections.abc import Iterable
from typing import Any

import yaml
from msgspec import field
from rich.padding import Padding

from gpudeck.cli import output
from gpudeck.cli.options import AS_KUBECTL, Connection, Output
from gpudeck.cluster import snapshot
from gpudeck.dialects.systems import CONFIG_MAP_NAMES
from gpudeck.kube.client import Client
from gpudeck.kube.objects import QUOTAS, ConfigMap, Object, Quota
from gpudeck.kube.watching import list_all, pages
from gpudeck.operations.migrate import Migration, plan_migration

_NAMED = 10


class _DaemonSet(Object):
    spec: dict[str, Any] = field(default_factory=dict)


async def migrate(*, output_format: Output = None, connection: Connection = AS_KUBECTL) -> None:
    """Read a cluster that another system runs, and print how to move it. It changes nothing."""
    async with connection.client() as client:
        now = await snapshot.of_live_cluster(client)
        migration = plan_migration(
            now, await list_all(client, QUOTAS, Quota), await _configuration(client)
        )
    if output_format in ("json", "yaml"):
        output.dump(migration, as_yaml=output_format == "yaml")
    elif migration.found:
        _show(migration, named=None if output_format == "wide" else _NAMED)
    else:
        output.show(output.plain("No node is run by a system that gpudeck replaces."))


async def _configuration(client: Client) -> list[str]:
    texts = []
    for daemon_set in await list_all(client, "/apis/apps/v1/daemonsets", _DaemonSet):
        for each in daemon_set.spec["template"]["spec"]["containers"]:
            variables = (
                f"{variable['name']}={variable.get('value', '')}"
                for variable in each.get("env", [])
            )
            texts.append(" ".join([*each.get("command", []), *each.get("args", []), *variables]))
    async for page in pages(client, "/api/v1/configmaps", ConfigMap):
        for config_map in page.items:
            if CONFIG_MAP_NAMES.search(config_map.metadata.name):
                texts += config_map.data.values()
    return texts


def _show(migration: Migration, *, named: int | None) -> None:
    def section(title: str, lines: Iterable[str], *, most: int | None = None) -> None:
        listed = list(lines) or ["None."]
        if most and len(listed) > most:
            listed[most:] = [f"and {len(listed) - most:,} more, which -o wide lists"]
        output.show(
            output.plain(title, "bold"),
            *(Padding.indent(output.plain(line), 2) for line in listed),
            output.plain(""),
        )

    section(
        "Found",
        (
            f"{each.system}: {output.counted(len(each.nodes), 'node')}, "
            f"{output.counted(each.pods, 'GPU pod')}"
            for each in migration.found
        ),
    )
    section(
        "Pods whose annotations name no card",
        (name for each in migration.found for name in each.pods_on_unknown_cards),
        most=named,
    )
    section("Units", migration.units)
    section("Chart values", yaml.safe_dump(migration.values, sort_keys=False).splitlines())
    section(
        "Quotas to extend",
        (
            f"kubectl patch quota -n {name.replace('/', ' ')} "
            f"-p '{json.dumps({'spec': {'hard': added}})}'"
            for name, added in migration.quotas.items()
        ),
    )
    for title, steps in (("Steps", migration.steps), ("The way back", migration.way_back)):
        section(title, (f"{number}. {step}" for number, step in enumerate(steps, 1)))
    section("Pods to drain before going back", migration.drain_before_going_back, most=named)
    section("What gpudeck does not replace", migration.not_replaced)
    section("What blocks a change to delivery: env", migration.blocks_env_delivery, most=named)
