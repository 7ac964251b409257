"""`gpudeck doctor`."""

from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Literal

from rich.padding import Padding

from gpudeck.cli import output
from gpudeck.cli.options import AS_KUBECTL, Connection, Namespace, Output
from gpudeck.cluster import snapshot
from gpudeck.kube.errors import ApiError
from gpudeck.model.errors import InputError
from gpudeck.operations.doctor import control, neighbours, nodes, runtime, tenant_path, tenants
from gpudeck.operations.doctor.findings import Context, Finding, NotChecked

_CHECKS: dict[str, Callable[[Context], AsyncIterator[Finding]]] = {
    "webhook": control.webhook,
    "policy": control.policy,
    "scheduler": control.scheduler,
    "agents": nodes.agents,
    "runtime class": runtime.runtime_class,
    "hidden cards": runtime.hidden_cards,
    "rival plugins": nodes.rival_plugins,
    "stale capacity": nodes.stale_capacity,
    "grants": tenants.grants,
    "quotas": tenants.quotas,
    "containers": runtime.containers,
    "nri mode": neighbours.nri_mode,
    "dra driver": neighbours.dra_driver,
    "autoscaler": neighbours.autoscaler,
    "gpu pod": tenant_path.gpu_pod,
}
_FINDINGS_STATUS = 3
_SUBJECTS_NAMED = 5
_STYLES = {"ok": "green", "failed": "bold red", "warning": "yellow", "skipped": "yellow"}


@dataclass
class _Result:
    name: str
    status: Literal["ok", "failed", "warning", "skipped"] = "ok"
    findings: list[Finding] = field(default_factory=list)
    note: str | None = None


async def doctor(
    *,
    probe: bool = False,
    namespace: Namespace = None,
    output_format: Output = None,
    connection: Connection = AS_KUBECTL,
) -> int:
    """Check an installation, and say how to mend it. The status is 3 if anything is wrong.

    Args:
        probe: Also run short-lived pods on up to five nodes. Without this, nothing is changed.
        namespace: Where to try a GPU pod.
    """
    async with connection.client() as client:
        installed = await snapshot.find_installation(client)
        if installed is None:
            raise InputError(
                "gpudeck is not installed here: there is no ConfigMap kube-public/gpudeck"
            )
        namespace = namespace or (await client.credentials.current()).namespace
        context = Context(
            client, await snapshot.of_live_cluster(client), installed.namespace, namespace, probe
        )
        results = [await _run(name, context) for name in _CHECKS]
    if output_format in ("json", "yaml"):
        output.dump({"checks": results}, as_yaml=output_format == "yaml")
    else:
        for result in results:
            _show(result, subjects_named=None if output_format == "wide" else _SUBJECTS_NAMED)
    return _FINDINGS_STATUS if any(result.status == "failed" for result in results) else 0


async def _run(name: str, context: Context) -> _Result:
    result = _Result(name)
    try:
        async for finding in _CHECKS[name](context):
            result.findings.append(finding)
    except (NotChecked, ApiError) as error:
        if isinstance(error, ApiError) and error.status not in (
            HTTPStatus.FORBIDDEN,
            HTTPStatus.NOT_FOUND,
        ):
            raise
        result.status, result.note = "skipped", str(error)
    if result.findings:
        is_mild = all(finding.is_warning for finding in result.findings)
        result.status = "warning" if is_mild else "failed"
    return result


def _show(result: _Result, *, subjects_named: int | None) -> None:
    output.show(
        output.plain(f"{result.status:<8}", _STYLES[result.status]) + output.plain(result.name)
    )
    alike: dict[tuple[str, str], list[str]] = {}
    for finding in result.findings:
        alike.setdefault((finding.problem, finding.fix), []).append(finding.subject)
    lines = [output.plain(result.note, "dim")] if result.note else []
    for (problem, fix), subjects in alike.items():
        named = subjects[:subjects_named]
        more = f" and {len(subjects) - len(named):,} more" if len(named) < len(subjects) else ""
        lines += [
            output.plain(f"{', '.join(named)}{more}: {problem}".removeprefix(": ")),
            output.plain(f"Mend: {fix}", "cyan"),
        ]
    output.show(*(Padding.indent(line, 8) for line in lines))
