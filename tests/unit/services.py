"""The simulation with controllers: evicted pods are replaced, and budgets count replicas."""

import asyncio
import itertools

import msgspec

from gpudeck.kube.disruption_budgets import DisruptionBudget
from gpudeck.kube.errors import ApiError
from tests.builders import budget, within
from tests.unit.simulation import Simulation


class Services(Simulation):
    """A pod with a grace period of an hour or more uses all of that period."""

    def __init__(self, *nodes, **settings):
        super().__init__(*nodes, **settings)
        self.ready_after_s = 0
        self.broke_a_budget = []
        self.fewest_ready = {}
        """The fewest ready pods of each protected namespace, at any time."""
        self._written, self._bound_s, self._limits = {}, {}, {}
        self._numbers = itertools.count()
        self.on_evict = self._replace
        self.on_bind = self._start

    def serve(self, *manifests):
        """These pods are replaced when they are evicted."""
        self._written |= {written["metadata"]["name"]: written for written in manifests}
        self.apply(*manifests)

    def limit_disruptions(self, namespace, *, max_unavailable):
        replicas = len(self._ready(namespace))
        self._limits[namespace] = replicas, replicas - max_unavailable
        self._count_ready()

    def delete(self, *names):
        super().delete(*(name for name in names if not self._is_ending_slowly(name)))

    async def create(self, path, body, **options):
        if path.endswith("/eviction") and (pod := self._pod_at(path)):
            pdb = self.budgets.get(pod.metadata.namespace)
            if pdb and pdb.allowed < 1:
                raise ApiError(429, "it would violate the pod's disruption budget")
            await super().call("DELETE", path, body["deleteOptions"])
        else:
            await super().create(path, body, **options)

    async def call(self, method, path, options=None, **more):
        pod = self.pods.get(path.split("/")[6])
        is_deletion = method == "DELETE" and pod and not options["dryRun"]
        if is_deletion and pod.metadata.namespace in self.budgets:
            self.broke_a_budget.append(pod.metadata.name)
        await super().call(method, path, options, **more)

    def _is_ending_slowly(self, name):
        pod = self.pods.get(name)
        return pod and pod.is_leaving and pod.spec.termination_grace_period_seconds >= 3600

    def _replace(self, gone):
        self._count_ready()
        if written := self._written.get(gone.metadata.name):
            name = f"{gone.metadata.name.partition('.')[0]}.{next(self._numbers)}"
            self.serve(written | {"metadata": written["metadata"] | {"name": name}})

    def _start(self, pod):
        self._bound_s[pod.metadata.name] = self.state.clock.monotonic_s()
        asyncio.get_running_loop().call_later(self.ready_after_s + 0.01, self._count_ready)

    def _ready(self, namespace):
        bound_before_s = self.state.clock.monotonic_s() - self.ready_after_s
        return [
            name
            for name, pod in self.pods.items()
            if pod.metadata.namespace == namespace
            and not pod.is_leaving
            and pod.spec.node_name
            and self._bound_s[name] <= bound_before_s
        ]

    def _count_ready(self):
        for namespace, (replicas, desired) in self._limits.items():
            ready = len(self._ready(namespace))
            self.fewest_ready[namespace] = min(ready, self.fewest_ready.get(namespace, ready))
            status = {
                "disruptionsAllowed": max(0, ready - desired),
                "expectedPods": replicas,
                "desiredHealthy": desired,
            }
            written = within(namespace, budget("all")) | {"spec": {"selector": {}}}
            pdb = msgspec.convert(written | {"status": status}, DisruptionBudget)
            self.budgets[namespace] = pdb
            self.state.disruption_budgets.put(pdb)

    async def find(self, path, kind):
        return self.budgets.get(path.split("/")[5])
