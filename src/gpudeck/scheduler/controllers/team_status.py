"""Keeps each Team's status current."""

import asyncio
import logging
from typing import Any

from gpudeck.cluster.state import ClusterState
from gpudeck.cluster.team_objects import TeamObject
from gpudeck.fairshare.reports import BudgetReport, TeamReport, team_reports
from gpudeck.kube.client import Client
from gpudeck.kube.errors import ApiError, KubeError
from gpudeck.kube.isolation import isolated
from gpudeck.kube.objects import timestamp
from gpudeck.kube.paths import TEAMS, path_to
from gpudeck.serving.loops import Pacer

log = logging.getLogger(__name__)

_PERIOD_SECONDS = 1.0
# Many busy teams then cost the API server at most 20 writes a second.
_SECONDS_PER_WRITE = 0.05
# Of a long pass, so that many teams or waiting pods do not take the scheduler's time.
_REST_FACTOR = 10
_FIGURES = ("guaranteed", "limit", "used", "borrowed")


class TeamStatusWriter:
    def __init__(self, state: ClusterState, client: Client) -> None:
        self.reports: list[TeamReport] = []
        """The latest, which the metrics show too."""
        self._state = state
        self._client = client

    async def run(self) -> None:
        while True:
            started_s, pacer, reports = self._state.clock.monotonic_s(), Pacer(), []
            with isolated("reporting on the teams"):
                for report in team_reports(self._state):
                    reports.append(report)
                    await pacer.pause_if_due()
            self.reports, took_s = reports, self._state.clock.monotonic_s() - started_s
            for report in reports:
                with isolated(f"writing the status of team {report.name}"):
                    await self._write(report)
            await asyncio.sleep(max(_PERIOD_SECONDS, min(30.0, _REST_FACTOR * took_s)))

    async def _write(self, report: TeamReport) -> None:
        team = self._state.teams.objects.get(report.name)
        if team is None or (status := _status_of(report, team)) == team.status:
            return
        try:
            await self._client.patch(
                f"{path_to(TEAMS, name=report.name)}/status", {"status": status}
            )
        except KubeError as error:
            if not (isinstance(error, ApiError) and error.is_not_found):
                log.warning("cannot write the status of team %s: %s", report.name, error)
        await asyncio.sleep(_SECONDS_PER_WRITE)


def _status_of(report: TeamReport, team: TeamObject) -> dict[str, Any]:
    is_valid = str(not report.problems)
    earlier = (each for each in team.status.get("conditions", ()) if each["status"] == is_valid)
    condition = {
        "type": "Valid",
        "status": is_valid,
        "reason": report.problems[0].reason if report.problems else "NoProblems",
        "message": "; ".join(each.message for each in report.problems[:16]),
        "lastTransitionTime": next((each["lastTransitionTime"] for each in earlier), timestamp()),
    }
    summary = {
        figure: " + ".join(each.format(getattr(each, figure)) for each in report.budgets)
        for figure in _FIGURES
    }
    return {
        "observedGeneration": team.metadata.generation,
        "namespaces": len(report.namespaces),
        "budgets": list(map(_budget_status, report.budgets)),
        "waitingPods": report.waiting_pods,
        "summary": summary,
        "conditions": [condition],
    }


def _budget_status(budget: BudgetReport) -> dict[str, Any]:
    amounts = {
        figure: {"cards": amount} if budget.unit == "cards" else {"memory": f"{amount}Mi"}
        for figure in _FIGURES
        for amount in [getattr(budget, figure)]
    }
    return {"models": list(budget.models), **amounts, "waitingPods": budget.waiting_pods}
