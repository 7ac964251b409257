import pytest

import gpudeck
from gpudeck.kube.apply import apply
from gpudeck.sandbox.controlplane import answers
from tests.builders import MEMORY, cards, deployment, node, pod, quota
from tests.lab import Lab
from tests.waiting import eventually


def job(name, limits, **spec):
    template = {"spec": pod(name, limits, restartPolicy="Never")["spec"]}
    spec = {"template": template, **spec}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec}


async def explained(lab, target, *, summary, **options):
    async def look():
        told = await lab.ask(gpudeck.explain, target, namespace=lab.namespace, **options)
        assert summary in told.summary
        return told

    return await eventually(look)


async def test_a_stuck_rollout_is_explained_and_its_remedy_finishes_it(lab):
    await lab.add_nodes(node("gpu", cards()))
    viewer = await lab.user("view")
    await lab.create(deployment(pod("web", "10Gi")))
    await lab.settled(running=1)
    await lab.kubectl("set", "image", "deployment/web", "main=newer")
    told = await explained(lab, "deployments.apps/web", summary="is stuck", kubeconfig=viewer)
    assert told.waiting.reason_codes[0] == "RolloutIsStuck"
    assert told.waiting.remedies[0].startswith("Raise maxUnavailable of deployment/web")
    assert sorted((each.node or "", each.cards) for each in told.pods) == [("", []), ("gpu", [0])]
    shown = (await lab.gpudeck("explain", "deploy/web", kubeconfig=viewer)).out
    assert shown.startswith(f"Deployment {lab.namespace}/web has 1 of 2 pods waiting. web-")

    path = f"/apis/apps/v1/namespaces/{lab.namespace}/deployments/web"
    await lab.client.patch(path, {"spec": {"strategy": {"rollingUpdate": {"maxUnavailable": 1}}}})
    await explained(lab, "Deployment/web", summary="has 1 pod, and none waits")
    assert [each["spec"]["containers"][0]["image"] for each in await lab.pods()] == ["newer"]


async def test_a_workload_whose_pods_are_refused_says_by_what(lab):
    await lab.add_nodes(node("gpu", cards()))
    nightly = {"schedule": "0 0 1 1 *", "jobTemplate": {"spec": job("nightly", "6")["spec"]}}
    await lab.create(
        deployment(pod("typo", "6")),
        job("typo", "6"),
        job("nightly", None) | {"kind": "CronJob", "spec": nightly},
    )
    refusal = (
        "the webhook pods.gpudeck.io refuses them: container main: gpudeck.io/memory is in bytes"
    )
    for target in ("deploy/typo", "job/typo", "cronjob/nightly"):
        told = await explained(lab, target, summary=f"cannot create its pods: {refusal}")
        assert told.waiting.reason_codes == ["PodsRefused"]

    await lab.create(quota({f"requests.{MEMORY}": "5Gi"}))
    await lab.create(job("pair", "4Gi", parallelism=2))
    told = await explained(lab, "jobs/pair", summary="cannot create its pods: exceeded quota: gpus")
    assert len(told.pods) == 1

    # The events of the first template are still there.
    fixed = deployment(pod("typo", "1Gi"))["spec"] | {
        "strategy": {"type": "Recreate", "rollingUpdate": None}
    }
    await lab.client.patch(
        f"/apis/apps/v1/namespaces/{lab.namespace}/deployments/typo", {"spec": fixed}
    )
    await explained(lab, "deploy/typo", summary="has 1 pod, and none waits")
    for target, error in (
        ("sts/typo", "StatefulSet"),
        ("rayjob/typo", "RayJob"),
        ("job/..", "Job"),
    ):
        with pytest.raises(gpudeck.Error, match=f"has no {error} '"):
            await lab.ask(gpudeck.explain, target, namespace=lab.namespace)
    await lab.kubectl("delete", "cronjob", "nightly")


async def test_a_custom_kind_is_followed_down_to_its_pods(lab):
    version = {"name": "v1alpha2", "served": True, "storage": True}
    version["schema"] = {
        "openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    }
    names = {"kind": "JobSet", "plural": "jobsets"}
    await apply(
        lab.client,
        {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": "jobsets.jobset.x-k8s.io"},
            "spec": {
                "group": "jobset.x-k8s.io",
                "scope": "Namespaced",
                "names": names,
                "versions": [version],
            },
        },
    )
    await lab.add_nodes(node("gpu", cards()))
    kind = {"apiVersion": "jobset.x-k8s.io/v1alpha2", "kind": "JobSet"}
    path = f"/apis/jobset.x-k8s.io/v1alpha2/namespaces/{lab.namespace}/jobsets"
    await eventually(lambda: answers(lab.client, path))
    await lab.create(kind | {"metadata": {"name": "train"}})
    uid = (await lab.get(f"{path}/train"))["metadata"]["uid"]
    workers = job("workers", 1, parallelism=2)
    workers["metadata"]["ownerReferences"] = [
        kind | {"name": "train", "uid": uid, "controller": True}
    ]
    await lab.create(workers, job("unrelated", "20Gi"))
    told = await explained(lab, "jobset/train", summary="has 1 of 2 pods waiting")
    assert told.waiting.cause == "every card that it could use is full"


async def test_a_namespace_that_is_named_like_a_kind_still_comes_first(lab):
    await lab.add_nodes(node("gpu", cards()))
    await (other := Lab(lab.plane, lab.client, "job")).open()
    await other.place(pod("one", "1Gi"))
    told = await lab.ask(gpudeck.explain, "job/one")
    await other.close(gracePeriodSeconds=0)
    assert (told.kind, told.namespace, told.node) == ("Pod", "job", "gpu")
