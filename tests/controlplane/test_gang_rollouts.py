"""Kubernetes' own Deployment controller rolls a gang to a new image."""

import pytest

from tests.builders import cards, cpus, deployment, node, pod
from tests.waiting import eventually


@pytest.mark.parametrize(
    ("nodes", "strategy"),
    [
        (4, {}),
        (4, {"rollingUpdate": {"maxUnavailable": "50%"}}),
        (4, {"type": "Recreate"}),
        (5, {"rollingUpdate": {"maxUnavailable": 0}}),
    ],
    ids=["default", "two at a time", "recreate", "by its surge"],
)
async def test_a_gang_gets_a_new_image(lab, nodes, strategy):
    await lab.add_nodes(node("gpu", cards(), count=nodes))
    template = pod("web", cpus(4, 1), options={"gang-size": "4"}, terminationGracePeriodSeconds=1)
    written = deployment(template, 4)
    written["spec"]["strategy"] = strategy
    await lab.create(written)
    await lab.settled(running=4)
    await lab.kubectl("set", "image", "deployment/web", "main=cuda-app:2")

    async def has_rolled():
        pods = await lab.pods()
        states = [(web["spec"]["containers"][0]["image"], web["status"]["phase"]) for web in pods]
        assert states == [("cuda-app:2", "Running")] * 4
        return True

    await eventually(has_rolled, "the rollout")
