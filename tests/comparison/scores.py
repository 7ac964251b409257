"""Holds gpudeck's scores for soft preferences against the totals that kube-scheduler logs."""

from collections import Counter

import msgspec

from gpudeck.kube.objects import Pod
from gpudeck.placement.effort import Effort
from tests.comparison.mismatches import state_of
from tests.comparison.samples import draw_preferences

KINDS = (
    "nodeAffinity",
    "podAffinity",
    "podAntiAffinity",
    "topologySpreadConstraints",
    "tolerations",
)


class ScoreComparison:
    def __init__(self):
        self.mismatches = []
        self.pods = 0
        """The pods that had several nodes to choose from."""
        self.decisive = Counter()
        """For each of `KINDS`, the pods whose best nodes would be others without it."""

    async def run(self, scheduler, seed):
        stored, totals = await scheduler.score(draw_preferences(seed, scheduler.release))
        state = state_of(stored, scheduler.release)
        for manifest in stored.probes:
            name = manifest["metadata"]["name"]
            if not (real := totals.get(name)):
                continue
            self.pods += 1
            if (own := _totals(state, manifest, real)) != real:
                self.mismatches.append(f"seed {seed}, {name}: gpudeck {own}, kube-scheduler {real}")
            for kind in KINDS:
                without = _totals(state, _without(manifest, kind), real)
                self.decisive[kind] += _best(without) != _best(real)


def _totals(state, manifest, nodes):
    table = state.ledger.table
    fitting = table.mask_of(nodes)
    totals = state.node_filters.preference_scores(msgspec.convert(manifest, Pod), fitting, Effort())
    return dict(zip(table.names_of(fitting), totals.tolist(), strict=True))


def _best(totals):
    return {node for node in totals if totals[node] == max(totals.values())}


def _without(manifest, kind):
    spec = {key: value for key, value in manifest["spec"].items() if key != kind}
    spec["affinity"] = {key: value for key, value in spec["affinity"].items() if key != kind}
    return manifest | {"spec": spec}
