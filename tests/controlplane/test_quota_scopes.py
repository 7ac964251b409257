"""gpudeck holds some keys of a quota itself, so it has to agree on which pods a quota counts."""

from gpudeck.kube.quotas import scopes_of
from tests.builders import pod, quota, slim
from tests.waiting import eventually

SCOPES = (
    "BestEffort",
    "NotBestEffort",
    "Terminating",
    "NotTerminating",
    "CrossNamespacePodAffinity",
)
TERM = {"topologyKey": "zone", "labelSelector": {}}


def requesting(cpu):
    return {"containers": [{"name": "main", "image": "x", "resources": {"requests": {"cpu": cpu}}}]}


def preferring(kind, **fields):
    terms = [{"weight": 1, "podAffinityTerm": TERM | fields}]
    return {"affinity": {kind: {"preferredDuringSchedulingIgnoredDuringExecution": terms}}}


SPECS = [
    requesting("0"),
    requesting("1m"),
    {"resources": {"requests": {"cpu": "1"}}},
    {"activeDeadlineSeconds": 600},
    preferring("podAffinity"),
    preferring("podAffinity", namespaces=["other"]),
    preferring("podAntiAffinity", namespaceSelector={}),
]


async def test_a_pod_is_in_the_scopes_in_which_kubernetes_counts_it(lab):
    await lab.create(*(quota({"pods": 99}, each.lower(), scopes=[each]) for each in SCOPES))

    async def counts():
        quotas = await lab.get(f"/api/v1/namespaces/{lab.namespace}/resourcequotas")
        assert all("used" in each["status"] for each in quotas["items"])
        return {
            each["spec"]["scopes"][0]: int(each["status"]["used"]["pods"])
            for each in quotas["items"]
        }

    expected = await eventually(counts)
    for number, spec in enumerate(SPECS):
        written = pod(name := f"pod-{number}")
        await lab.create(written | {"spec": written["spec"] | spec})
        for scope in scopes_of(slim(await lab.get(f"{lab.pods_path}/{name}")).spec):
            expected[scope] += 1

        async def agrees(spec=spec):
            assert await counts() == expected, spec
            return True

        await eventually(agrees)
