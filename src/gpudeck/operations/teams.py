"""The teams of a live cluster, as `gpudeck teams -o json` prints them."""

import msgspec

from gpudeck.cluster.snapshot import of_live_cluster
from gpudeck.cluster.team_reports import TeamReport, team_reports
from gpudeck.kube.client import Client
from gpudeck.model.errors import InputError, quoted


class TeamList(msgspec.Struct):
    teams: list[TeamReport]


async def live_teams(client: Client, name: str | None, namespace: str | None) -> TeamList:
    now = await of_live_cluster(client)
    if now.teams is None:
        raise InputError("this takes the right to list teams.gpudeck.io and namespaces")
    if name and name not in now.state.teams.by_name:
        raise InputError(f"the cluster has no team {quoted(name)}")
    return TeamList(
        [
            each
            for each in team_reports(now.state)
            if name in (None, "", each.name) and namespace in (None, *each.namespaces)
        ]
    )
