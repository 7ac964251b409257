"""The extender's four verbs. It turns each call into a decision, and the decision into a reply."""

import logging
from itertools import starmap

from gpudeck.cluster.convert import checked_needs
from gpudeck.cluster.node_filters import has_only_known_rules
from gpudeck.cluster.state import ClusterState
from gpudeck.decisions.placing import Shortlist, scores
from gpudeck.kube.errors import KubeError
from gpudeck.kube.paths import PODS, path_to
from gpudeck.model.errors import InputError
from gpudeck.model.reasons import Reason
from gpudeck.placement.engine import Placement
from gpudeck.placement.refusals import Unschedulable
from gpudeck.scheduler import metrics
from gpudeck.scheduler.actions.bind import UNCONFIRMED, Binder
from gpudeck.scheduler.controllers.gangs import GangController
from gpudeck.scheduler.controllers.preemption import Preemptor
from gpudeck.scheduler.controllers.requeue import Requeuer
from gpudeck.scheduler.extender.nomination import Nominator
from gpudeck.scheduler.extender.protocol import (
    BindingArgs,
    BindingResult,
    ExtenderArgs,
    FilterResult,
    HostPriority,
    PreemptionArgs,
    PreemptionResult,
)

log = logging.getLogger(__name__)


class Extender:
    def __init__(
        self,
        state: ClusterState,
        binder: Binder,
        requeuer: Requeuer,
        preemptor: Preemptor,
        gangs: GangController,
        nominator: Nominator,
    ) -> None:
        self._state = state
        self._binder = binder
        self._requeuer = requeuer
        self._preemptor = preemptor
        self._gangs = gangs
        self._nominator = nominator

    def filter(self, args: ExtenderArgs) -> FilterResult:
        """It never awaits, so nothing can change the ledger between the decision and its hold."""
        state, pod, uid = self._state, args.pod, args.pod.metadata.uid
        if state.holds.is_settling(uid):
            return FilterResult(error=UNCONFIRMED)
        self._binder.forget(uid)
        self._requeuer.forget(uid)
        self._preemptor.forget(uid)
        try:
            needs = checked_needs(pod, state.settings)
        except InputError as error:
            return args.failing(dict.fromkeys(args.names, str(error)))

        match self._gangs.filter(pod, needs, args) or self._nominator.decide(needs, args):
            case str(node):
                return args.passing([node])
            case Placement() as placement:
                self._binder.assume(pod, needs, placement)
                if self._nominator.awaits(uid):
                    # After a refusal, kube-scheduler would preempt for a pod that has room.
                    return FilterResult(
                        error=f"it has room on {placement.node}, which is tried next"
                    )
                return args.passing([placement.node])
            case Shortlist(nodes):
                self._binder.assume(pod, needs, None)
                return args.passing(nodes)
            case Unschedulable() as unschedulable:
                self._requeuer.add(pod, needs, unschedulable)
                if not unschedulable.is_yielding:
                    self._preemptor.consider(pod, needs, self._sure_nodes(unschedulable, args))
                return args.failing(unschedulable.refusal.messages)
            case Reason(message=message):
                return args.failing(dict.fromkeys(args.names, message))

    def _sure_nodes(self, refused: Unschedulable, args: ExtenderArgs) -> frozenset[str]:
        """Nobody is evicted outside a sample, unless kube-scheduler would take the pod there."""
        is_sure = not self._nominator.is_sample(args) or has_only_known_rules(self._state, args.pod)
        return refused.nodes if is_sure else frozenset(args.names)

    def prioritize(self, args: ExtenderArgs) -> list[HostPriority]:
        try:
            needs = checked_needs(args.pod, self._state.settings)
        except InputError:
            return []
        by_node = scores(self._state, needs, args.mask(self._state.ledger.table))
        return list(starmap(HostPriority, by_node.items()))

    async def preempt(self, args: PreemptionArgs) -> PreemptionResult:
        try:
            needs = checked_needs(args.pod, self._state.settings)
        except InputError:
            return PreemptionResult.of({})
        return PreemptionResult.of(await self._preemptor.correct(args, needs))

    async def bind(self, args: BindingArgs) -> BindingResult:
        name = f"{args.pod_namespace}/{args.pod_name}"
        path, uid = path_to(PODS, args.pod_namespace, args.pod_name), args.pod_uid
        try:
            await (self._gangs.bind(uid, args.node) or self._binder.bind(path, uid, args.node))
        except (InputError, KubeError) as error:
            log.info("did not bind %s: %s", name, error, extra={"pod": name, "node": args.node})
            metrics.BINDINGS.labels("failed").inc()
            return BindingResult(str(error))
        log.info("bound %s to %s", name, args.node, extra={"pod": name, "node": args.node})
        metrics.BINDINGS.labels("bound").inc()
        return BindingResult()
