import gpudeck
from tests.builders import cards, gang, node, pod, pod_group

CLUSTER = {"nodes": [node("gpu", cards(count=2), count=3)]}


def template(limits=2, **options):
    written = pod("", limits, options=options)
    return {"metadata": written["metadata"], "spec": written["spec"]}


def workload(version, kind, name, **spec):
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": spec}


def placed(manifests, **settings):
    pods = gpudeck.plan(manifests, cluster=CLUSTER | {"settings": settings}).pods
    return [each.name for each in pods if each.node], pods[-1]


def test_of_two_jobs_one_is_placed_whole_and_the_other_not_at_all():
    spec = {"parallelism": 2, "template": template(**{"gang-size": "2"})}
    names, last = placed([workload("batch/v1", "Job", name, **spec) for name in "ab"])
    assert names == ["a-0", "a-1"]
    assert (last.gang, last.reason_codes) == ("job/b", ["GangDoesNotFit"])
    assert last.reason == "its gang does not fit as a whole: it needs 2 members, and 1 would fit"


def test_a_gang_with_too_few_members_takes_no_room_and_surplus_members_go_alone():
    names, last = placed([*gang("few", 2, 2, size=3), *gang("many", 4, 2, size=2)])
    assert names == ["many-0", "many-1", "many-2"]
    assert last.reason_codes == ["NoIdleCard"]


def test_all_roles_of_one_controller_are_one_gang_and_a_job_sets_jobs_are_not():
    roles = {
        "Master": {"template": template(None, **{"gang-size": "5"})},
        "Worker": {"replicas": 4, "template": template(**{"gang-size": "5"})},
    }
    assert (
        placed(workload("kubeflow.org/v1", "PyTorchJob", "p", pytorchReplicaSpecs=roles))[0] == []
    )
    job = {"spec": {"parallelism": 2, "template": template(**{"gang-size": "2"})}}
    jobs = [{"name": "j", "replicas": 2, "template": job}]
    job_set = workload("jobset.x-k8s.io/v1alpha2", "JobSet", "s", replicatedJobs=jobs)
    assert placed(job_set)[0] == ["s-j-0", "s-j-1"]


def test_a_pod_group_in_the_manifests_holds_for_its_pods():
    pods = [pod(f"p-{n}", 2, labels={"scheduling.x-k8s.io/pod-group": "g"}) for n in range(4)]
    assert len(placed(pods)[0]) == 3
    assert placed([*pods, pod_group("g", 4, system="coscheduling")])[0] == []


def test_a_volcano_job_needs_all_its_pods_unless_it_says_otherwise():
    task = {"name": "t", "replicas": 4, "template": template({"volcano.sh/gpu-number": 2})}
    for spec, count in (({}, 0), ({"minAvailable": 3}, 3)):
        job = workload("batch.volcano.sh/v1alpha1", "Job", "v", tasks=[task], **spec)
        assert len(placed(job, takeVolcanoGangs=True)[0]) == count
