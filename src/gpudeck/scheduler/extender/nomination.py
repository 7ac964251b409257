"""Brings a pod to a node that lay outside kube-scheduler's sample.

An extender may only choose among the nodes that it is offered. But kube-scheduler tries a pod's
`status.nominatedNodeName` first, with all of its filters.
"""

import asyncio
import logging
from dataclasses import dataclass, field

from gpudeck.cluster.state import ClusterState
from gpudeck.decisions.placing import Decision, Shortlist, decide
from gpudeck.decisions.sampling import SAMPLE_NODES, decide_from_sample
from gpudeck.kube.client import Client
from gpudeck.kube.errors import ApiError, KubeError
from gpudeck.kube.fit_errors import fit_error_of
from gpudeck.kube.objects import Pod
from gpudeck.placement.engine import Placement
from gpudeck.placement.needs import PodNeeds
from gpudeck.scheduler import metrics
from gpudeck.scheduler.actions.touch import for_each, patch_pod
from gpudeck.scheduler.extender.protocol import ExtenderArgs
from gpudeck.serving.loops import repeat

log = logging.getLogger(__name__)

# kube-scheduler clears a nomination as it records a failed attempt, so it is given time for that.
_PERIOD_SECONDS = 0.1
_RETRY_SECONDS = 1.0


@dataclass
class _Nomination:
    node: str
    is_wanted: bool = True
    """An unwanted nomination is taken back, or kube-scheduler keeps the pod's CPU free there."""
    rejected: set[str] = field(default_factory=set)
    """The nodes that kube-scheduler has turned down since the pod was last refused."""
    written_version: int = 0


class Nominator:
    def __init__(self, state: ClusterState, client: Client) -> None:
        self._state = state
        self._client = client
        self._nominations: dict[str, _Nomination] = {}

    def _is_sample(self, args: ExtenderArgs) -> bool:
        return args.pod.spec.scheduler_name == self._state.settings.scheduler_names[-1] and (
            len(args.names) >= SAMPLE_NODES or _is_nominated(args)
        )

    def awaits(self, uid: str) -> bool:
        """Whether the last decision was for a node that kube-scheduler has yet to try."""
        return uid in self._nominations and self._nominations[uid].is_wanted

    def decide(self, needs: PodNeeds, args: ExtenderArgs) -> Decision:
        """Decides on any pod. If the pod's place is outside its sample, that node is nominated."""
        pod = args.pod
        uid = pod.metadata.uid
        if not (needs.request.asks and self._is_sample(args)):
            decision, node = decide(self._state, pod, needs, args), ""
        else:
            node = _node_outside(decision := self._from_sample(needs, args), args)
        if node and node == pod.status.nominated_node_name:
            # kube-scheduler has just tried that node, and knows of a reason against the node.
            self._nominations.setdefault(uid, _Nomination(node)).rejected.add(node)
            node = _node_outside(decision := self._from_sample(needs, args), args)
        if node:
            nomination = self._nominations.setdefault(uid, _Nomination(node))
            nomination.node, nomination.is_wanted = node, True
        elif isinstance(decision, Placement | Shortlist):
            self._nominations.pop(uid, None)
        elif uid in self._nominations:
            self._nominations[uid].is_wanted = False
            self._nominations[uid].rejected.clear()
        return decision

    def _from_sample(self, needs: PodNeeds, args: ExtenderArgs) -> Decision:
        pod = args.pod
        table = self._state.ledger.table
        suited = self._state.node_filters.feasible(pod, needs).nodes
        if earlier := self._nominations.get(pod.metadata.uid):
            suited = suited & ~table.mask_of(earlier.rejected)
        return decide_from_sample(
            self._state, pod, needs, args.mask(table), suited, is_nominated=_is_nominated(args)
        )

    async def run(self) -> None:
        await repeat("nominating nodes", self._write_changes, _PERIOD_SECONDS)

    async def _write_changes(self) -> None:
        due = []
        for uid, nomination in list(self._nominations.items()):
            if (pod := self._state.pods.unbound.get(uid)) is None:
                del self._nominations[uid]
                continue
            # kube-scheduler does not call the extender if no node passes its own filters.
            if uid not in self._state.holds and fit_error_of(pod).nodes_by_reason:
                nomination.is_wanted = False
            if pod.metadata.version < nomination.written_version:
                continue
            if (pod.status.nominated_node_name == nomination.node) != nomination.is_wanted:
                due.append((pod, nomination))
            elif not nomination.is_wanted:
                del self._nominations[uid]
        if due:
            await for_each(due, lambda change: self._write(*change))

    async def _write(self, pod: Pod, nomination: _Nomination) -> None:
        status: dict[str, object] = {
            "nominatedNodeName": nomination.node if nomination.is_wanted else None
        }
        # With the version, the write can neither touch a bound pod nor undo a preemption's node.
        same: dict[str, object] = {"resourceVersion": pod.metadata.resource_version}
        try:
            if written := await patch_pod(self._client, pod, same, status):
                nomination.written_version = written.metadata.version
                metrics.NOMINATIONS.inc(nomination.is_wanted)
        except KubeError as error:
            if not (isinstance(error, ApiError) and error.is_conflict):
                log.warning("cannot nominate a node for %s: %s", pod.path, error)
                await asyncio.sleep(_RETRY_SECONDS)


def _is_nominated(args: ExtenderArgs) -> bool:
    return args.names == [args.pod.status.nominated_node_name]


def _node_outside(decision: Decision, args: ExtenderArgs) -> str:
    return (
        decision.node if isinstance(decision, Placement) and decision.node not in args.names else ""
    )
