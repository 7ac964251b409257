"""How the Job controller counts a pod that ends."""

from msgspec import field

from gpudeck.kube.objects import Object, Slim

# The controller counts a pod only while the pod has this finalizer.
TRACKING_FINALIZER = "batch.kubernetes.io/job-tracking"
DISRUPTION_TARGET = "DisruptionTarget"


class _ConditionPattern(Slim):
    type: str = ""


class _Rule(Slim):
    on_pod_conditions: tuple[_ConditionPattern, ...] | None = None


class _FailurePolicy(Slim):
    rules: tuple[_Rule, ...] | None = None


class _JobSpec(Slim):
    pod_failure_policy: _FailurePolicy = field(default_factory=_FailurePolicy)


class Job(Object):
    spec: _JobSpec = field(default_factory=_JobSpec)

    @property
    def has_rule_for_disruptions(self) -> bool:
        return any(
            pattern.type == DISRUPTION_TARGET
            for rule in self.spec.pod_failure_policy.rules or ()
            for pattern in rule.on_pod_conditions or ()
        )
