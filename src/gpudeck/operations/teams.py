"""The teams of a live cluster, as `gpudeck teams -o json` prints them."""

import msgspec

from gpudeck.fairshare.reports import TeamlessReport, TeamReport, teamless_report
from gpudeck.kube.client import Client
from gpudeck.kube.listers import Lister
from gpudeck.model.errors import InputError, quoted
from gpudeck.snapshots.visible import visible_cluster


class TeamList(msgspec.Struct):
    teams: list[TeamReport]
    teamless: TeamlessReport | None = None
    """This is given only if all teams are asked for, and the user may list the namespaces."""


async def live_teams(client: Client, name: str | None, namespace: str | None) -> TeamList:
    snapshot = await visible_cluster(Lister(client), namespace)
    if snapshot.teams is None and not snapshot.has_digest:
        raise InputError("this takes the right to list teams.gpudeck.io and namespaces")
    reports = [report for report in snapshot.team_reports() if name in (None, "", report.name)]
    if name and not reports:
        only = snapshot.only_namespace
        where = f"the namespace {quoted(only)}" if only else "the cluster"
        raise InputError(f"{where} has no team {quoted(name)}")
    reports = [report for report in reports if namespace in (None, *report.namespaces)]
    is_whole = snapshot.teams and not (name or namespace)
    return TeamList(reports, teamless_report(snapshot.state) if is_whole else None)
