import copy

import jsonpatch
import pytest

from gpudeck.admission.mutation import prepare_pod
from gpudeck.model.settings import Settings
from tests.builders import VOLCANO_NUMBER, container, pod

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def prepared(manifest, **settings):
    changes = prepare_pod(manifest, Settings.from_mapping(settings))
    return jsonpatch.apply_patch(manifest, changes.patch), changes.warnings


def test_a_second_pass_changes_nothing_and_warns_of_nothing():
    own = [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}] * 2
    manifest = pod(
        "p",
        container("a", 1, env=own),
        container("b"),
        nodeName="n",
        schedulerName="volcano",
        annotations={"gpudeck.io/grant": "{}", "env.gpudeck.io/a.X": "1"},
    )
    once, warnings = prepared(manifest, runtimeClassName="nvidia")
    assert len(warnings) == 5
    assert once["metadata"]["annotations"] == {}
    assert prepare_pod(once, Settings(runtime_class_name="nvidia")).patch == []


def test_the_patch_gives_the_edited_copy_and_leaves_the_written_pod_alone():
    copied = {"gpudeck.io/grant": "{}", "env.gpudeck.io/a~1.X": "1", "kept/~": "yes"}
    manifest = pod("p", "1Gi", nodeName="n", annotations=copied, futureField=None)
    untouched = copy.deepcopy(manifest)
    changes = prepare_pod(manifest, Settings())
    assert manifest == untouched
    assert jsonpatch.apply_patch(manifest, changes.patch) == changes.edited
    assert changes.edited["metadata"]["annotations"] == {"kept/~": "yes"}
    assert changes.edited["spec"]["futureField"] is None


def test_containers_that_share_a_yaml_anchor_are_edited_apart():
    anchored = {"limits": {"nvidia.com/gpu": "1", "nvidia.com/gpumem": "3000"}}
    manifest = pod("p", *(container(name, resources=anchored) for name in "ab"))
    edited = prepare_pod(manifest, Settings(delivery="dra")).edited
    assert [written["resources"]["claims"] for written in edited["spec"]["containers"]] == [
        [{"name": "gpudeck-a"}],
        [{"name": "gpudeck-b"}],
    ]


def test_a_writer_stops_owning_only_the_fields_that_were_rewritten():
    def owned(spec_fields, container_fields):
        containers = {'k:{"name":"main"}': {f"f:{name}": {} for name in container_fields}}
        spec = {f"f:{name}": {} for name in spec_fields} | {"f:containers": containers}
        return [{"manager": "helm", "fieldsV1": {"f:spec": spec}}, {"manager": "no fields"}]

    manifest = pod("p", "1Gi", tolerations=[{"operator": "Exists"}])
    manifest["metadata"]["managedFields"] = owned(
        ["schedulerName", "tolerations"], ["env", "resources"]
    )
    assert prepared(manifest)[0]["metadata"]["managedFields"] == owned(
        ["tolerations"], ["resources"]
    )


def test_the_containers_own_variables_are_kept_and_can_refer_to_the_grant():
    own = {"name": "LIMIT", "value": "$(GPUDECK_MEMORY_MIB)", "futureField": 1}
    result, warnings = prepared(pod("p", container("main", "1Gi", env=[own])))
    assert result["spec"]["containers"][0]["env"][-1] == own
    assert warnings == []


def test_a_node_name_narrows_every_term_of_an_existing_affinity():
    terms = [
        {"matchExpressions": [{"key": "zone", "operator": "In", "values": [zone]}]} for zone in "ab"
    ]
    result, _ = prepared(
        pod(
            "p",
            1,
            nodeName="n",
            affinity={"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}},
        )
    )
    pin = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n"]}]}
    assert result["spec"]["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"] == [
        term | pin for term in terms
    ]
    assert "nodeName" not in result["spec"]


def test_a_toleration_is_added_once_and_only_to_gpu_pods():
    settings = {"toleratedTaints": ["nvidia.com/gpu", "sku"]}
    own = [{"key": "sku", "operator": "Exists"}, {"key": "nvidia.com/gpu", "value": "other"}]
    once, _ = prepared(pod("p", "1Gi", tolerations=own), **settings)
    assert once["spec"]["tolerations"] == [*own, {"key": "nvidia.com/gpu", "operator": "Exists"}]
    assert prepared(once, **settings)[0] == once
    assert "tolerations" not in prepared(pod("p", 0), **settings)[0]["spec"]


def test_a_runtime_class_of_the_pods_own_is_kept():
    result, warnings = prepared(pod("p", 1, runtimeClassName="kata"), runtimeClassName="nvidia")
    assert result["spec"]["runtimeClassName"] == "kata"
    assert "was kept" in warnings[0]


@pytest.mark.parametrize(("opted_in", "scheduler"), [(False, "volcano"), (True, "gpudeck")])
def test_a_gang_stays_with_volcano_unless_the_operator_opts_in(opted_in, scheduler):
    gang = pod(
        "p",
        {VOLCANO_NUMBER: 1},
        annotations={"scheduling.k8s.io/group-name": "g"},
        schedulerName="volcano",
    )
    assert prepared(gang, takeVolcanoGangs=opted_in)[0]["spec"]["schedulerName"] == scheduler
