"""`gpudeck teams`."""

from collections.abc import Sequence
from dataclasses import asdict

from gpudeck import api
from gpudeck.cli import output
from gpudeck.cli.options import AS_KUBECTL, AllNamespaces, Connection, Namespace, Output
from gpudeck.fairshare.reports import TeamReport
from gpudeck.model.teams import CARD, Unit, format_amount
from gpudeck.model.wording import listed


def teams(
    name: str | None = None,
    /,
    *,
    namespace: Namespace = None,
    all_namespaces: AllNamespaces = False,
    output_format: Output = None,
    connection: Connection = AS_KUBECTL,
) -> None:
    """Show each budget's guarantee, use, borrowing and waiting pods.

    Args:
        name: Only this team.
        namespace: Only this namespace's team.
        all_namespaces: Every team, which is the default.
    """
    listing = api.teams(name, namespace=None if all_namespaces else namespace, **asdict(connection))
    if output.dumped(listing, output_format):
        return
    if listing.teams:
        show_teams(listing.teams, wide=output_format == "wide")
    else:
        output.show("There are no teams.")
    if teamless := listing.teamless:
        used, borrowed = (
            format_amount(round(cards * CARD), Unit.CARDS)
            for cards in (teamless.used_cards, teamless.borrowed_cards)
        )
        message = (
            f"Pods of no team, in {listed(teamless.namespaces)}, use {used} and borrow {borrowed}. "
            "No team limit holds them."
        )
        output.show(output.plain(message, "yellow"))


def show_teams(reports: Sequence[TeamReport], *, wide: bool = False) -> None:
    rows = []
    for team in reports:
        extra = [str(team.weight), ",".join(team.namespaces)] if wide else []
        for budget in team.budgets:
            figures = budget.guaranteed, budget.limit, budget.used, budget.borrowed
            amounts = map(budget.format, figures)
            rows.append([team.name, budget.title, *amounts, str(budget.waiting_pods), *extra])
        if not team.budgets:
            rows.append([team.name, "none", *"----", str(team.waiting_pods), *extra])
    headings = ["TEAM", "BUDGET", "GUARANTEED", "LIMIT", "USED", "BORROWED", "WAITING"]
    output.show(output.table(headings + ["WEIGHT", "NAMESPACES"] * wide, rows))
    for team in reports:
        for problem in team.problems:
            output.show(output.plain(f"{team.name}: {problem.message}.", "yellow"))
