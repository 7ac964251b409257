"""What a replica runs while it leads: the extender and the controllers, over one state."""

import asyncio

from gpudeck.cluster.kept_room import record_for_lease
from gpudeck.cluster.state import ClusterState
from gpudeck.kube.client import Client
from gpudeck.kube.leases import Term
from gpudeck.scheduler.actions.bind import Binder
from gpudeck.scheduler.actions.evict import Evictor
from gpudeck.scheduler.controllers.autoscaling import AutoscalingController
from gpudeck.scheduler.controllers.billing import Billing
from gpudeck.scheduler.controllers.eviction import run_evictions
from gpudeck.scheduler.controllers.gangs import GangController
from gpudeck.scheduler.controllers.gathering import GatheringController
from gpudeck.scheduler.controllers.grant_claims import ClaimAllocator
from gpudeck.scheduler.controllers.idle import IdleWatcher
from gpudeck.scheduler.controllers.pinning import run_pinning
from gpudeck.scheduler.controllers.pod_group_status import run_pod_group_status
from gpudeck.scheduler.controllers.preemption import Preemptor
from gpudeck.scheduler.controllers.probes import Prober
from gpudeck.scheduler.controllers.requeue import Requeuer
from gpudeck.scheduler.controllers.reservations import run_reservations
from gpudeck.scheduler.controllers.resizing import Resizer
from gpudeck.scheduler.controllers.team_status import TeamStatusWriter
from gpudeck.scheduler.digests import DigestServer
from gpudeck.scheduler.extender.nomination import Nominator
from gpudeck.scheduler.extender.verbs import Extender
from gpudeck.scheduler.libraries import Libraries


class Leader:
    def __init__(
        self,
        state: ClusterState,
        client: Client,
        term: Term,
        *,
        namespace: str = "gpudeck",
        image: str = "gpudeck",
    ) -> None:
        """`namespace` and `image` are gpudeck's own, for the placeholders and the probes."""
        self.state = state
        self.kept_room = ""
        """For the Lease, where the commands read it. Another thread reads this."""
        self._client = client
        self.libraries = Libraries(state, client, namespace)
        self._binder = Binder(state, client, term, self.libraries)
        self._requeuer = Requeuer(state, client)
        evictor, requeue = Evictor(state, client, term), self._requeuer.requeue
        self._preemptor = Preemptor(state, evictor, requeue)
        self._gangs = GangController(state, client, term, self._binder, evictor, requeue)
        self._gathering = GatheringController(state, client, self._gangs.unplaced)
        self.autoscaling = AutoscalingController(
            state, client, term, self._gangs.barred_nodes, namespace=namespace, image=image
        )
        self._prober = Prober(state, client, self._gangs.unplaced, namespace=namespace, image=image)
        self._nominator = Nominator(state, client)
        self.extender = Extender(
            state, self._binder, self._requeuer, self._preemptor, self._gangs, self._nominator
        )
        self.team_status = TeamStatusWriter(state, client)
        self.digests = DigestServer(state, lambda: self.team_status.reports)
        self._resizer = Resizer(state, client, term)
        self._billing = Billing(state, term)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._requeuer.run())
            tasks.create_task(self._preemptor.run())
            tasks.create_task(self._gangs.run())
            tasks.create_task(self._nominator.run())
            tasks.create_task(self._gathering.run())
            tasks.create_task(self.autoscaling.run())
            tasks.create_task(run_pinning(self.state, self._client))
            tasks.create_task(self._resizer.run())
            tasks.create_task(run_pod_group_status(self.state, self._client))
            tasks.create_task(run_reservations(self.state, self._requeuer.requeue))
            tasks.create_task(run_evictions(self.state, self._client))
            tasks.create_task(self.team_status.run())
            tasks.create_task(IdleWatcher(self.state, self._client).run())
            tasks.create_task(self._billing.run())
            tasks.create_task(self.state.learner.run())
            tasks.create_task(self._binder.resolve_unconfirmed())
            tasks.create_task(self.libraries.restore_deleted())
            if self.state.settings.probes_nodes:
                tasks.create_task(self._prober.run())
            if self.state.settings.delivery == "dra":
                tasks.create_task(ClaimAllocator(self.state, self._client).run())
            while True:
                await asyncio.sleep(1)
                now_s = self.state.clock.monotonic_s()
                self._binder.expire(now_s=now_s)
                self.state.heartbeats.expire(now_s=now_s)
                self.state.contenders.expire(now_s=now_s)
                self.state.changed.emit()
                self.kept_room = record_for_lease(self.state)
