"""The teams of a live cluster, as `gpudeck teams -o json` prints them."""

import msgspec

from gpudeck.fairshare.reports import TeamReport
from gpudeck.kube.client import Client
from gpudeck.kube.listers import Lister
from gpudeck.model.errors import InputError, quoted
from gpudeck.snapshots.visible import visible_cluster


class TeamList(msgspec.Struct):
    teams: list[TeamReport]


async def live_teams(client: Client, name: str | None, namespace: str | None) -> TeamList:
    now = await visible_cluster(Lister(client), namespace)
    if now.teams is None and not now.has_digest:
        raise InputError("this takes the right to list teams.gpudeck.io and namespaces")
    reports = now.team_reports()
    if name and not any(each.name == name for each in reports):
        where = (
            f"the namespace {quoted(now.only_namespace)}" if now.only_namespace else "the cluster"
        )
        raise InputError(f"{where} has no team {quoted(name)}")
    return TeamList(
        [
            each
            for each in reports
            if name in (None, "", each.name) and namespace in (None, *each.namespaces)
        ]
    )
