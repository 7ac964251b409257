import asyncio
import base64
import ssl
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta

from gpudeck.admission.certificates.issuing import Keyring, issue
from gpudeck.admission.certificates.rotation import WEBHOOKS_PATH
from gpudeck.kube.apply import apply
from gpudeck.kube.credentials import trusting
from tests.builders import cards, node, pod
from tests.waiting import eventually

KEYS = "/api/v1/namespaces/gpudeck/secrets/gpudeck-keys"


def made(days_ago=0):
    return issue(
        ["127.0.0.1"], now=datetime.now(UTC) - timedelta(days=days_ago), lifetime=timedelta(days=90)
    )


@asynccontextmanager
async def serving(lab, pair, *flags):
    installation, usual = lab.box.installation, lab.scheduler.process.command

    async def restart(command, data):
        await lab.scheduler.stop()
        await lab.client.patch(KEYS, {"data": data})
        lab.scheduler.process.command = command
        await lab.scheduler.start()
        await installation.until_ready()

    await restart([*usual, "--certificate-seconds=60", *flags], Keyring(pair).write())
    try:
        yield
    finally:
        await restart(usual, Keyring(made()).write())


async def rotates_under_load(lab, old):
    """Creates pods, and connects afresh with the published bundle, until `old` is replaced."""
    process, names = lab.scheduler.process.pid, []

    async def is_replaced():
        bundle = (await lab.get(WEBHOOKS_PATH))["webhooks"][0]["clientConfig"]["caBundle"]
        tls = trusting(base64.b64decode(bundle).decode())
        _, writer = await asyncio.open_connection("127.0.0.1", lab.scheduler.webhook_port, ssl=tls)
        served = ssl.DER_cert_to_PEM_cert(
            writer.get_extra_info("ssl_object").getpeercert(True)
        ).encode()
        writer.close()
        names.append(f"pod-{len(names)}")
        await lab.create(pod(names[-1], "1Mi"))
        return served != old.certificate and served

    served = await eventually(is_replaced)
    await lab.settled(running=len(names))
    assert lab.scheduler.process.pid == process
    return served


async def test_gpudeck_replaces_a_certificate_that_is_due_and_no_pod_misses_placement(lab):
    await lab.add_nodes(node("gpu", cards(), pods=1000))
    old = made(days_ago=70)
    async with serving(lab, old):
        assert await rotates_under_load(lab, old) != old.certificate


async def test_a_renewal_by_another_issuer_is_taken_up_with_its_new_authority(lab):
    await lab.add_nodes(node("gpu", cards(), pods=1000))
    await lab.box.installation.configure(
        lab.box.installation.settings, certManager={"enabled": True}
    )
    old, new = made(), made()
    secret = {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": "gpudeck-certificate", "namespace": "gpudeck"},
    }
    await apply(lab.client, secret | {"data": old.write()})
    async with serving(lab, old, "--certificate-secret=gpudeck-certificate"):
        await apply(lab.client, secret | {"data": new.write()})
        assert await rotates_under_load(lab, old) == new.certificate
