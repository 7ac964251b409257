"""Builders for what real pods have beside cards: volumes, ports, affinity and spread."""

from tests.builders import container

HOSTNAME = "kubernetes.io/hostname"
ZONE = "topology.kubernetes.io/zone"
DRIVER = "disks.example.com"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


def asking(limits, *, host_port=None, **others):
    """A main container, as in `asking(1, cpu=8, **{"rdma/hca": 1})`."""
    main = container("main", limits)
    main["resources"]["limits"] = main["resources"]["limits"] | others
    ports = [{"containerPort": host_port, "hostPort": host_port}]
    return main | ({"ports": ports} if host_port else {})


def bound_claim(name, *, namespace=None, mode="ReadWriteOnce", node=None, zone=None):
    """Returns a CSI volume and its claim. The name is NAMESPACE-ANYTHING, unless one is given."""
    namespace = namespace or name.partition("-")[0]
    size = {"storage": "1Gi"}
    volume_name = f"{namespace}.{name}"
    volume = {
        "capacity": size,
        "accessModes": [mode],
        "csi": {"driver": DRIVER, "volumeHandle": volume_name},
        "claimRef": {"namespace": namespace, "name": name},
    }
    if needed := [
        {"key": key, "operator": "In", "values": [value]}
        for key, value in ((HOSTNAME, node), (ZONE, zone))
        if value
    ]:
        volume["nodeAffinity"] = {"required": {"nodeSelectorTerms": [{"matchExpressions": needed}]}}
    claim = {"accessModes": [mode], "resources": {"requests": size}, "volumeName": volume_name}
    annotations = {"pv.kubernetes.io/bind-completed": "yes"}
    return [
        _manifest("PersistentVolume", {"name": volume_name}, volume),
        _manifest(
            "PersistentVolumeClaim",
            {"name": name, "namespace": namespace, "annotations": annotations},
            claim,
        )
        | {"status": {"phase": "Bound"}},
    ]


def unbound_claim(name, *, namespace=None):
    """A claim whose volume will be provisioned where its first pod goes."""
    metadata = {"name": name, "namespace": namespace or name.partition("-")[0]}
    spec = {
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": "1Gi"}},
        "storageClassName": "on-demand",
    }
    return _manifest("PersistentVolumeClaim", metadata, spec)


def attach_limit(node, count):
    driver = {"name": DRIVER, "nodeID": node, "allocatable": {"count": count}}
    manifest = _manifest("CSINode", {"name": node}, {"drivers": [driver]})
    return manifest | {"apiVersion": "storage.k8s.io/v1"}


def _manifest(kind, metadata, spec):
    return {"apiVersion": "v1", "kind": kind, "metadata": metadata, "spec": spec}


# Each of these returns fields for `builders.pod`.


def mounting(*claims):
    volumes = [
        {"name": f"data-{position}", "persistentVolumeClaim": {"claimName": claim}}
        for position, claim in enumerate(claims)
    ]
    return {"volumes": volumes}


def _term(app, key):
    return {"labelSelector": {"matchLabels": {"app": app}}, "topologyKey": key}


def kept_apart(app, key=HOSTNAME):
    return {"labels": {"app": app}, "affinity": {"podAntiAffinity": {REQUIRED: [_term(app, key)]}}}


def beside(app, key=HOSTNAME):
    return {"affinity": {"podAffinity": {REQUIRED: [_term(app, key)]}}}


def spread_over(app, key=HOSTNAME):
    constraint = _term(app, key) | {"maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}
    return {"labels": {"app": app}, "topologySpreadConstraints": [constraint]}


def rather_apart(app, key=HOSTNAME, *, weight=100):
    preferred = {PREFERRED: [{"weight": weight, "podAffinityTerm": _term(app, key)}]}
    return {"labels": {"app": app}, "affinity": {"podAntiAffinity": preferred}}


def rather_beside(app, key=HOSTNAME, *, weight=100, **scope):
    preferred = {PREFERRED: [{"weight": weight, "podAffinityTerm": _term(app, key) | scope}]}
    return {"affinity": {"podAffinity": preferred}}


def rather_spread(app, key=HOSTNAME):
    constraint = _term(app, key) | {"maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway"}
    return {"labels": {"app": app}, "topologySpreadConstraints": [constraint]}


def rather_in(key=ZONE, **weights):
    """Prefers the nodes whose label has some values, as in `rather_in(a=10, b=90)`."""
    terms = [
        {
            "weight": weight,
            "preference": {"matchExpressions": [{"key": key, "operator": "In", "values": [value]}]},
        }
        for value, weight in weights.items()
    ]
    return {"affinity": {"nodeAffinity": {PREFERRED: terms}}}
