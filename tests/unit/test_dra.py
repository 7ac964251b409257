"""The claims that carry a grant under `delivery: dra`."""

import jsonpatch
import msgspec
import pytest

from gpudeck.admission.mutation import prepare_pod
from gpudeck.admission.reapplying import keep_rewritten_fields
from gpudeck.agent.kubelet.dra_plugin import granted_uuids
from gpudeck.cluster.convert import checked_needs
from gpudeck.delivery.dra import claims_in
from gpudeck.kube.claims import Claim
from gpudeck.model.errors import InputError
from gpudeck.model.grants import Grant, Share
from gpudeck.model.settings import Settings
from gpudeck.operations.explain.diagnosis.findings import schedulers_cause
from tests.builders import container, pod, slim

DRA = Settings(delivery="dra")
WRITTEN = pod("p", container("a", "1Gi"), container("b" * 63, 1), container("plain"))


def admitted(written, settings=DRA):
    return jsonpatch.apply_patch(written, prepare_pod(written, settings).patch)


def test_each_gpu_container_gets_a_claim_of_its_own_once():
    once = admitted(WRITTEN)
    claims = claims_in(slim(once))
    assert list(claims) == ["a", "b" * 63]
    assert len({*claims.values()}) == 2
    assert max(map(len, claims.values())) <= 63
    assert admitted(once) == once
    assert len(checked_needs(slim(once), DRA).request.asks) == 2


def test_a_container_cannot_name_anothers_claim():
    forged = admitted(WRITTEN)
    forged["spec"]["containers"][2]["resources"]["claims"] = [{"name": "gpudeck-a"}]
    assert "plain" not in claims_in(slim(admitted(forged)))
    with pytest.raises(InputError, match="create it again"):
        checked_needs(slim(forged), DRA)


def test_a_copied_pod_loses_its_claims_under_another_delivery():
    assert admitted(admitted(WRITTEN), Settings())["spec"]["resourceClaims"] == []


def test_an_update_that_leaves_the_claims_out_keeps_them():
    old = admitted(WRITTEN)
    patch = keep_rewritten_fields(WRITTEN, old, DRA).patch
    assert jsonpatch.apply_patch(WRITTEN, patch)["spec"] == old["spec"]


@pytest.mark.parametrize(
    ("changed", "words"),
    [
        ({}, ""),
        ({"device": "another"}, "for another pod"),
        ({"node": "elsewhere"}, "for another pod"),
        ({"notes": {}}, "has no grant"),
        ({"claim": "stray"}, "no container with a grant"),
    ],
)
def test_the_kubelet_is_told_only_the_cards_of_the_claims_own_container(changed, words):
    grant = Grant.of({"a": (Share("GPU-a", 0, 1),), "b": (Share("GPU-b", 1, 1),)})
    own = {"device": "uid", "node": "gpu", "notes": {"gpudeck.io/grant": grant.encode()}}
    own |= {"claim": "made-b"} | changed
    made = [{"name": f"gpudeck-{each}", "resourceClaimName": f"made-{each}"} for each in "ab"]
    bound = pod("p", annotations=own["notes"], nodeName=own["node"])
    bound["metadata"]["uid"], bound["status"] = "uid", {"resourceClaimStatuses": made}
    status = {"allocation": {"devices": {"results": [{"device": own["device"]}]}}}
    claim = msgspec.convert({"metadata": {"name": own["claim"]}, "status": status}, Claim)
    if words:
        with pytest.raises(InputError, match=words):
            granted_uuids(claim, slim(bound), "gpu")
    else:
        assert granted_uuids(claim, slim(bound), "gpu") == ["GPU-b"]


def test_explain_names_the_template_of_a_claim_that_was_never_made():
    waiting = admitted(pod("p", "1Gi"))
    assert "from the template gpudeck-grant" in schedulers_cause(slim(waiting))
    waiting["status"] = {"resourceClaimStatuses": [{"name": "gpudeck-main"}]}
    assert schedulers_cause(slim(waiting)) == "no scheduler has tried it yet"
