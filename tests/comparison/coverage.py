"""Shows by the model that a sample is not trivial: each rule and each field decides something."""

from collections import Counter

from tests.comparison.samples import Sample, is_finished, node_names
from tests.kube_model.filters import Cluster
from tests.kube_model.objects import Pod

# Each of these is easy to overlook, and has to change some answer when it is left out.
FIELDS = (
    *("initContainers", "restartPolicy", "overhead", "limits", "containerStatuses", "conditions"),
    *("ephemeral-storage", "hugepages-2Mi", "rdma/hca", "tolerations", "matchFields"),
    *("hostIP", "protocol", "hostNetwork", "namespaces", "namespaceSelector"),
    *("matchLabelKeys", "mismatchLabelKeys", "minDomains", "deletionTimestamp"),
    *("nodeAffinityPolicy", "nodeTaintsPolicy"),
)


def attempts(sample, release=(1, 34)):
    """Returns the model's attempt for each probe's name."""
    cluster = Cluster(*sample.surroundings, release=release)
    placed = [Pod(pod) for pod in sample.bound if not is_finished(pod)]
    return {pod["metadata"]["name"]: cluster.attempt(Pod(pod), placed) for pod in sample.probes}


def decisive_rules(sample, release=(1, 34)):
    """Counts the pairs of a probe and a node that only one rule refuses, or that none does."""
    counts = Counter()
    for attempt in attempts(sample, release).values():
        for node in node_names(sample):
            rules = [rule for rule, _ in attempt.refusals(node)] or ["none"]
            counts.update(rules * (len(rules) == 1))
    return counts


def is_decisive(field, sample):
    """Returns whether some probe would get other nodes, if no pod had the field."""
    changed = Sample(sample.surroundings, *_without(field, [sample.bound, sample.probes]))
    pairs = zip(attempts(sample).values(), attempts(changed).values(), strict=True)
    return any(before.feasible() != after.feasible() for before, after in pairs)


def _without(field, value):
    if isinstance(value, dict):
        return {key: _without(field, value[key]) for key in value if key != field}
    return [_without(field, item) for item in value] if isinstance(value, list) else value
