"""Where a probe has room to run, whom it would keep waiting, and why a node is not proven."""

from collections.abc import Iterable, Mapping

from gpudeck.cluster.state import ClusterState
from gpudeck.model.probes import PROBE_SHARE_MIB, Proof
from gpudeck.model.quantities import format_mib
from gpudeck.placement.ledger import Host, Ledger
from gpudeck.placement.needs import PodNeeds
from gpudeck.placement.transaction import Transaction


def cards_with_room(ledger: Ledger, host: Host, model: str) -> list[str]:
    """The UUIDs of the node's cards of that model on which a probe would fit now."""
    table = ledger.table
    free_mib = table.free_mib[:, table.columns[host.name]].tolist()
    return [
        card.uuid
        for card, mib in zip(host.cards, free_mib, strict=False)
        if card.model == model and mib >= PROBE_SHARE_MIB and not (card.fault or card.profile)
    ]


def wanted_nodes(
    state: ClusterState, probes: Mapping[str, str], waiting: Iterable[PodNeeds]
) -> set[str]:
    """The nodes on which a waiting pod would fit if their probes were gone.

    `probes` has the UID of the probe on each node.
    """
    wanted: set[str] = set()
    with Transaction(state.ledger) as transaction:
        for uid in probes.values():
            transaction.release(uid)
        for needs in waiting:
            nodes = state.ledger.table.mask_of(probes.keys() - wanted)
            if not nodes.any():
                break
            wanted.update(state.engine.fitting_nodes(needs, nodes))
    return wanted


def why_unproven(ledger: Ledger, host: Host, proof: Proof) -> str:
    """Empty if the strongest tier that the settings allow has passed."""
    reasons = [
        f"the probe of {verdict.trial.title} failed: {verdict.failure}"
        for verdict in proof.verdicts
        if verdict.failure
    ]
    if proof.untried is None:
        return "; ".join(reasons) if proof.verdicts else "simulated cards have no driver to probe"
    if host.closed:
        progress = "cannot run, since the node takes no new pods"
    elif cards_with_room(ledger, host, proof.model):
        progress = "has not finished yet"
    else:
        progress = f"waits for a card with {format_mib(PROBE_SHARE_MIB)} free"
    return "; ".join([*reasons, f"the probe of {proof.untried.title} {progress}"])
