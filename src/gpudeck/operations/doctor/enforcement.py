"""Checks whether each node has proven that it can hold a share to its memory limit."""

from collections.abc import AsyncIterator

from gpudeck.decisions.probing import why_unproven
from gpudeck.model.probes import PROBES_ANNOTATION
from gpudeck.operations.doctor.findings import Context, Finding, NotChecked

_AFTER_FAILURE = (
    "new shares there get the next weaker limit, or only the watchdog; once the cause is fixed, "
    f"`kubectl annotate node NODE {PROBES_ANNOTATION}-` has the node probed again"
)
_UNTIL_PROBED = "new shares there have only the watchdog until the probe has run"


async def limits(context: Context) -> AsyncIterator[Finding]:
    if not context.settings.probes_nodes:
        raise NotChecked("nodes are probed only under enforcement auto, with the webhook")
    ledger = context.state.ledger
    proofs = [(host, proof) for host in ledger.hosts.values() for proof in host.proofs]
    if not any(proof.verdicts or proof.untried for _, proof in proofs):
        raise NotChecked("no node has a driver to probe; a sandbox has only simulated cards")
    for host, proof in proofs:
        if why := why_unproven(ledger, host, proof):
            has_failed = any(verdict.failure for verdict in proof.verdicts)
            fix = _AFTER_FAILURE if has_failed else _UNTIL_PROBED
            # Pods still start on the node, so this is only a warning.
            yield Finding(f"on its {proof.model}, {why}", fix, host.name, is_warning=True)
