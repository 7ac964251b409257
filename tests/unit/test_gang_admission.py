"""What the webhook does with a gang's members."""

import pytest

from gpudeck.admission.mutation import prepare_pod
from gpudeck.model.errors import InputError
from gpudeck.model.settings import Settings
from tests.builders import pod

GROUP = "scheduling.k8s.io/group-name"


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"gang": "job"}, "needs gpudeck.io/gang-size"),
        ({"gang-size": "2"}, "has no controller"),
        ({"gang": " ", "gang-size": "2"}, "has to be a name"),
        ({"gang": "job", "gang-size": "0"}, "write 1 to 1024"),
        ({"gang": "job", "gang-size": "1025"}, "write 1 to 1024"),
        ({"gang": "job", "gang-size": "two"}, "is no number of pods"),
        ({"gang-topology": "rack"}, "is for the pods of a gang"),
        ({"gang": "job", "gang-size": "2", "gang-topology": "rack=a"}, "is no key of a node label"),
        ({"gang-sise": "2"}, "did you mean gpudeck.io/gang-size"),
    ],
)
def test_a_gang_that_makes_no_sense_is_refused_at_creation(options, error):
    with pytest.raises(InputError, match=error):
        prepare_pod(pod("member", 1, options=options), Settings())


@pytest.mark.parametrize(
    ("written", "taken", "is_routed"),
    [
        ({"options": {"gang": "job", "gang-size": "2"}}, (), True),
        ({"annotations": {GROUP: "job"}}, (), False),
        ({"annotations": {GROUP: "job"}}, ("volcano",), True),
        ({"labels": {"scheduling.x-k8s.io/pod-group": "job"}}, ("volcano",), False),
        ({"labels": {"scheduling.x-k8s.io/pod-group": "job"}}, ("coscheduling",), True),
    ],
)
def test_a_member_without_cards_comes_only_where_no_other_scheduler_has_it(
    written, taken, is_routed
):
    settings = Settings(take_pod_groups=taken, runtime_class_name="nvidia")
    paths = {each["path"] for each in prepare_pod(pod("launcher", **written), settings).patch}
    assert ("/spec/schedulerName" in paths) == is_routed
    assert "/spec/runtimeClassName" not in paths
