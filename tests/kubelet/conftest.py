"""One real node serves all of these tests, with the real chart installed by the real helm."""

import asyncio
import fcntl
import itertools
import json
import os
import shutil
import sys
from contextlib import asynccontextmanager

import pytest
import yaml

import gpudeck
from gpudeck.kube.apply import apply
from gpudeck.kube.client import Client
from gpudeck.kube.errors import ApiError
from gpudeck.sandbox import binaries
from gpudeck.sandbox.controlplane import ControlPlane, answers
from gpudeck.sandbox.installation import CHART
from tests.builders import NVIDIA_RUNTIME, container, pod
from tests.kubelet import images
from tests.kubelet.machine import API_ADDRESS, CNI_PLUGINS, NODE, Machine, private_network
from tests.lab import Lab, LivePod, run
from tests.limiter.rig import TENANT
from tests.limiter.standin import build_cuda
from tests.nvml.standin import StandIn, stand_in_cards
from tests.requirements import require
from tests.waiting import PATIENCE_SECONDS, eventually

# The node starts out as the GPU Operator leaves it. Priorities are limited as on GKE.
EXAMPLE = yaml.safe_load((CHART / "examples" / "gpu-operator.yaml").read_text())
LIMITED_PRIORITIES = {
    "apiVersion": "apiserver.config.k8s.io/v1",
    "kind": "ResourceQuotaConfiguration",
    "limitedResources": [
        {
            "resource": "pods",
            "matchScopes": [
                {
                    "scopeName": "PriorityClass",
                    "operator": "In",
                    "values": ["system-node-critical", "system-cluster-critical"],
                }
            ],
        }
    ],
}
VALUES = EXAMPLE | {
    "criticalPodsQuota": True,
    "gpushareUnit": "MiB",
    "image": {"repository": images.GPUDECK},
    "kubeScheduler": {"image": {"repository": images.KUBE_SCHEDULER}},
    # One replica halves the time of each upgrade. The first installation has the usual two.
    "scheduler": {"nodeSelector": {"kubernetes.io/hostname": NODE}, "replicas": 1},
    "imagePullPolicy": "Never",
    "agent": EXAMPLE["agent"] | {"extraArgs": ["--check-seconds=2"]},
}
RESTRICTED = {
    "runAsNonRoot": True,
    "runAsUser": 1000,
    "allowPrivilegeEscalation": False,
    "readOnlyRootFilesystem": True,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}
_numbers = itertools.count()


def real(name, limits=None, **fields):
    """A container that prints its environment, and the driver and devices that it was given."""
    script = (
        "env; [ -d /driver ] && echo DRIVER=yes; "
        "echo DEVICES=$(cd /dev; ls nvidia[0-9]* 2>/dev/null); "
        "echo MARKERS=$(ls /var/run/nvidia-container-devices 2>/dev/null); "
        "echo END=; trap exit TERM; sleep $0 & wait"
    )
    command = ["sh", "-c", script, str(fields.pop("seconds", 1_000_000))]
    return container(name, limits, image=images.WORKLOAD, command=command, **fields)


def real_pod(name, limits=None, **fields):
    return pod(name, real("main", limits), **fields)


class Site:
    def __init__(self, plane, client, machine, driver):
        self.plane, self.client, self.machine, self.driver = plane, client, machine, driver
        self.archives = []
        self.home = Lab(plane, client, "gpudeck")
        self.cards = stand_in_cards(8, total_mib=81920, model="NVIDIA A100-SXM4-80GB")

    async def helm(self, *arguments, values=None):
        flags = (
            f"--kubeconfig={self.plane.kubeconfig}",
            "--namespace=gpudeck",
            f"--timeout={PATIENCE_SECONDS * 2:.0f}s",
        )
        environment = os.environ | {"HOME": str(self.plane.home)}
        ran = await run(
            self.plane.programs / "helm",
            *arguments,
            *flags,
            stdin=json.dumps(values),
            env=environment,
        )
        assert ran.status == 0, ran.err + (await self.home.kubectl("describe", "pods")).out

    async def install(self, **values):
        arguments = (
            "upgrade",
            "--install",
            "gpudeck",
            CHART,
            "--create-namespace",
            "--wait",
            "--values=-",
        )
        await self.helm(*arguments, values=VALUES | values)
        await self.until_rolled_out(has_webhook=values.get("webhook", True))

    async def until_rolled_out(self, *, has_webhook=True):
        # A replica that is draining still admits pods, under the settings that it had.
        async def has_drained():
            replicas = await self.own_pods("scheduler")
            return not any("deletionTimestamp" in replica["metadata"] for replica in replicas)

        await eventually(has_drained)
        if has_webhook:
            await self.until_serving()

    async def until_probed(self, reason=None):
        """With no reason, until the limiter has passed. The probe then holds no room."""

        async def look():
            (report,) = (await self.home.ask(gpudeck.status, NODE)).nodes
            (enforcement,) = report.enforcement or [None]
            assert enforcement
            assert (
                reason in (enforcement.reason or "")
                if reason
                else enforcement.protection == "limiter"
            ), enforcement
            return not any(
                listed.name.startswith("gpudeck-probe-") for listed in await self.home.pods()
            )

        await eventually(look, "the probe's end")

    async def until_serving(self):
        async def admits():
            try:
                await self.client.call(
                    "POST",
                    "/api/v1/namespaces/default/pods",
                    pod("probe", 1),
                    query={"dryRun": "All"},
                )
            except ApiError as error:
                raise AssertionError(error) from None
            return True

        await eventually(admits)

    async def switch_runtime(self, mode, **flags):
        """As an upgrade of the toolkit would, followed by a restart of the agent."""
        self.machine.set_runtime(mode, **flags)
        await self.restart_agent()

        async def is_told():
            (agent,) = await self.own_pods("agent")
            is_cdi = (await self.inventory()).get("cdi", False)
            return agent["status"]["containerStatuses"][0]["ready"] and is_cdi == (mode != "legacy")

        await eventually(is_told, "the agent's report")
        if (await self.home.ask(gpudeck.status, NODE)).nodes[0].enforcement:
            await self.until_probed()

    async def restart_agent(self):
        (old,) = await self.own_pods("agent")
        await self.home.delete(old.name)

        async def is_replaced():
            agents = await self.own_pods("agent")
            return [
                agent.name != old.name and "containerStatuses" in agent["status"]
                for agent in agents
            ] == [True]

        await eventually(is_replaced, "a new agent")

    async def inventory(self, name=NODE):
        node = await self.home.get(f"/api/v1/nodes/{name}")
        return json.loads(
            node["metadata"]["annotations"].get("gpudeck.io/inventory", '{"cards": []}')
        )

    async def own_pods(self, component):
        """On the first node. The DaemonSet may still have a pod for a second one that has gone."""
        pods = await self.home.get(
            f"{self.home.pods_path}?labelSelector=app.kubernetes.io/component={component}"
            f"&fieldSelector=spec.nodeName={NODE}"
        )
        return [LivePod(item) for item in pods["items"]]


class RealLab(Lab):
    def __init__(self, site):
        super().__init__(site.plane, site.client, f"lab-{next(_numbers)}")
        self.site = site

    async def inside(self, name, container="main"):
        """The environment that the container itself printed."""

        async def look():
            try:
                said = await self.client.call(
                    "GET", f"{self.pods_path}/{name}/log", query={"container": container}
                )
            except ApiError as error:
                raise AssertionError(error) from None
            assert b"END=" in said, said
            return dict(line.split("=", 1) for line in said.decode().splitlines())

        return await eventually(look)

    async def cards_inside(self, name, container="main", cards=None):
        """The UUIDs of the devices that it has, which have to be the ones that it is told of."""
        inside = await self.inside(name, container)
        minors = [int(device.removeprefix("nvidia")) for device in inside["DEVICES"].split()]
        uuids = [(cards or self.site.cards)[minor].uuid for minor in minors]
        assert sorted(inside["GPUDECK_CARD_UUIDS"].split(",")) == sorted(uuids)
        return uuids


def container_ids(pod):
    statuses = pod["status"].get("initContainerStatuses", []) + pod["status"]["containerStatuses"]
    return [status.get("containerID") for status in statuses]


async def restarted(lab, before):
    async def look():
        now = await lab.pod(before.name)
        (status,) = now["status"]["containerStatuses"]
        assert "running" in status["state"], now["status"]
        return status["containerID"] != container_ids(before)[-1]

    await eventually(look, "a restart")


async def kubelet_restart(lab):
    await lab.site.machine.stop_kubelet()
    lab.site.machine.start_kubelet()
    # It has admitted the pods that it found by the time that it runs a new one.
    await lab.place(real_pod(f"witness-{next(_numbers)}", nodeName=NODE))


@pytest.fixture(scope="package")
def image(tmp_path_factory, worker_id):
    """Built once in a run, by whichever worker asks first."""
    programs = (
        "buildah",
        "mmdebstrap",
        "containerd",
        "ctr",
        "runc",
        "busybox",
        "unshare",
        "nsenter",
        "ip",
        "pgrep",
        "musl-gcc",
    )
    require(sys.platform == "linux" and os.geteuid() == 0, "a real kubelet needs root on Linux")
    require(
        all(map(shutil.which, programs)) and CNI_PLUGINS.is_dir(),
        "a real kubelet needs the packages that .ci/run installs",
    )
    own = tmp_path_factory.getbasetemp()
    shared = own if worker_id == "master" else own.parent
    with (shared / "image.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return images.gpudeck_itself(shared)


@pytest.fixture(scope="package")
async def site(tmp_path_factory, image):
    release = binaries.chosen_release()
    programs = await binaries.control_plane(release)
    home = tmp_path_factory.mktemp("machine")
    driver = StandIn(tmp_path_factory.mktemp("driver"))
    driver.folder.chmod(0o755)
    build_cuda(driver.folder)
    shutil.copy(TENANT, driver.folder)
    archives = [
        images.pause(home, shutil.which("busybox")),
        images.workload(home, shutil.which("busybox")),
        images.kube_scheduler(home, programs / "kube-scheduler", release),
        image,
        images.musl(home),
    ]
    # With no kube-proxy, the API server has the Service's address itself, and dials pods directly.
    api_flags = ["--enable-aggregator-routing", "--kubelet-preferred-address-types=InternalIP"]
    admission = {
        "apiVersion": "apiserver.config.k8s.io/v1",
        "kind": "AdmissionConfiguration",
        "plugins": [{"name": "ResourceQuota", "configuration": LIMITED_PRIORITIES}],
    }
    (home / "admission.json").write_text(json.dumps(admission))
    api_flags.append(f"--admission-control-config-file={home}/admission.json")
    with private_network():
        plane = ControlPlane(programs, home, address=API_ADDRESS, port=443, api_flags=api_flags)
        machine = Machine(home, plane, driver)
        async with Client(plane.admin) as client:
            site = Site(plane, client, machine, driver)
            try:
                site.archives = archives
                driver.show(site.cards)
                await plane.start(client)
                await machine.boot(images=archives)
                await apply(client, NVIDIA_RUNTIME)
                await site.install(scheduler=VALUES["scheduler"] | {"replicas": 2})
                await site.until_probed()
                yield site
            finally:
                machine.pull_plug()
                await plane.stop()
                for bulky in archives:
                    bulky.unlink()
                shutil.rmtree(home / "var-lib", ignore_errors=True)


@asynccontextmanager
async def second_machine(lab, home, driver, archives, mode="cdi"):
    machine = Machine(home, lab.plane, driver, name="other", number=1)
    machine.set_runtime(mode)
    await machine.boot(images=archives)
    try:
        await eventually(lambda: asyncio.sleep(0, (machine.plugins / "kubelet.sock").exists()))
        await eventually(lambda: answers(lab.client, "/api/v1/nodes/other"))
        yield machine
    finally:
        machine.pull_plug()
        await lab.client.call("DELETE", "/api/v1/nodes/other")
        on_it = {"fieldSelector": "spec.nodeName=other"}
        for path in (lab.pods_path, lab.site.home.pods_path):
            await lab.client.call("DELETE", path, {"gracePeriodSeconds": 0}, query=on_it)
        shutil.rmtree(home / "var-lib", ignore_errors=True)


@pytest.fixture
async def lab(site):
    lab = RealLab(site)
    await lab.open()
    yield lab
    await lab.close()
