"""Teams and quotas."""

from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence

from gpudeck.dialects import hami
from gpudeck.dialects.parse import accepted_resources, resources_at_the_node
from gpudeck.dialects.quotas import held_keys
from gpudeck.dialects.rivals import gpu_resources
from gpudeck.fairshare.reports import team_reports
from gpudeck.kube.paths import QUOTAS
from gpudeck.kube.quotas import Quota
from gpudeck.kube.watching import list_all
from gpudeck.model.settings import Settings
from gpudeck.model.wording import listed
from gpudeck.operations.doctor.findings import Context, Finding, NotChecked

_FIXES = {
    "Unreadable": "correct its spec",
    "NamespaceInTwoTeams": "take the namespace out of all teams but one",
    "GuaranteesBeyondCapacity": "lower a guarantee, or add cards",
    "ModelMatchesNoCard": "name the model by whole words of its name, in the first budget that "
    "is to count it",
}


async def teams(context: Context) -> AsyncIterator[Finding]:
    if context.now.teams is None:
        raise NotChecked("this takes the right to list teams.gpudeck.io and namespaces")
    for team in team_reports(context.now.state):
        for problem in team.problems:
            # An autoscaler may add the cards when they are needed.
            is_mild = problem.reason in ("GuaranteesBeyondCapacity", "ModelMatchesNoCard")
            yield Finding(problem.message, _FIXES[problem.reason], team.name, is_warning=is_mild)


async def quotas(context: Context) -> AsyncIterator[Finding]:
    settings, by_namespace = context.now.settings, defaultdict(list)
    for quota in await list_all(context.client, QUOTAS, Quota):
        if _gpu_keys(quota, settings):
            by_namespace[quota.metadata.namespace].append(quota)
        of_classes = {
            f"{each}.deviceclass.resource.k8s.io/devices" for each in settings.device_classes
        }
        if dead := sorted(of_classes & quota.spec.hard.keys()):
            yield Finding(
                f"nothing counts {listed(dead)} in the quota {quota.metadata.name}, since gpudeck "
                "creates no claim",
                "put the namespace in a Team, and take that key out of the quota",
                quota.metadata.namespace,
            )
    for namespace, own in sorted(by_namespace.items()):
        team = context.now.state.teams.of(namespace)
        for problem, fix in _ways_around(
            own, settings, has_rival=hami.CARDS in context.now.state.nodes.offered
        ):
            if team:
                problem += f", up to the limits of team {team.name}"
                yield Finding(
                    problem, "take the GPU keys out of the quota", namespace, is_warning=True
                )
            else:
                yield Finding(problem, f"put the namespace in a Team, or {fix}", namespace)


def _gpu_keys(quota: Quota, settings: Settings) -> list[str]:
    names = gpu_resources(settings)
    return [
        key
        for key in quota.spec.hard
        if key.removeprefix("requests.").removeprefix("limits.") in names
    ]


def _ways_around(
    own: Sequence[Quota], settings: Settings, *, has_rival: bool
) -> Iterator[tuple[str, str]]:
    """Each with its fix. A quota counts each resource name by itself."""
    for quota in own:
        held = {each.written for each in held_keys(quota.spec.hard, settings).values()}
        if dead := [
            key
            for key in _gpu_keys(quota, settings)
            if key not in held and not key.startswith("requests.")
        ]:
            yield (
                f"nothing counts {listed(dead)} in the quota {quota.metadata.name}, so pods can "
                "pass it",
                "write requests. before the resource's name",
            )
        if (
            has_rival
            and f"requests.{hami.CARDS}" in held
            and hami.CARDS not in accepted_resources(settings)
        ):
            yield (
                "pods that are left to NVIDIA's plugin do not see gpudeck's use of the quota "
                f"{quota.metadata.name}",
                "set takeNvidiaGpu",
            )
    # A pod outside a quota's scopes is not counted at all.
    covered = {key for each in own if not each.is_scoped for key in each.spec.hard}
    wanted = (f"requests.{name}" for name in resources_at_the_node(settings))
    if missing := [key for key in wanted if key not in covered]:
        yield (
            "a quota limits some GPU resource names, and pods can use the others freely",
            "add these to a quota with no scopes, as 0 if they are not to be used: "
            f"{', '.join(missing)}",
        )
