"""The API server keeps its connections to a webhook, and may use one just as the replica ends."""

import asyncio
import base64
import ssl
from contextlib import AsyncExitStack, closing, suppress
from datetime import UTC, datetime, timedelta

import pytest
from aiohttp import web

from gpudeck.admission.certificates.issuing import issue
from gpudeck.kube.errors import ApiError
from gpudeck.serving.http import listening
from tests.builders import pod
from tests.waiting import eventually

WEBHOOKS = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations"


class SlowService:
    """Holds back what a replica sends, until the API server has sent its next call."""

    def __init__(self):
        self.port = 0
        self.called = asyncio.Event()

    async def connect(self, reader, writer):
        from_replica, to_replica = await asyncio.open_connection("127.0.0.1", self.port)

        async def calls():
            with suppress(OSError):
                while chunk := await reader.read(1 << 16):
                    self.called.set()
                    if not to_replica.is_closing():
                        to_replica.write(chunk)

        async def answers():
            with closing(writer), closing(to_replica), suppress(OSError):
                while chunk := await from_replica.read(1 << 16):
                    await self.called.wait()
                    writer.write(chunk)

        await asyncio.gather(calls(), answers())


def refusing(name):
    """The refusal tells which replica answered."""

    async def review(request):
        uid = (await request.json())["request"]["uid"]
        response = {"uid": uid, "allowed": False, "status": {"message": f"answered by {name}"}}
        kind = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview"}
        return web.json_response(kind | {"response": response})

    return [web.post("/", review)]


@pytest.fixture
def pair():
    return issue(["127.0.0.1"], now=datetime.now(UTC), lifetime=timedelta(hours=1))


@pytest.fixture
def tls(pair, tmp_path):
    (file := tmp_path / "pair.pem").write_bytes(pair.certificate + pair.key)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(file)
    return context


@pytest.fixture
async def service(lab, pair):
    service = SlowService()
    with closing(await asyncio.start_server(service.connect, "127.0.0.1")) as server:
        rule = {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"]}
        webhook = {
            "name": "ending.gpudeck.io",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "rules": [rule | {"operations": ["CREATE"]}],
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": lab.namespace}},
            "clientConfig": {
                "url": f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}/",
                "caBundle": base64.b64encode(pair.authority).decode(),
            },
        }
        await lab.client.create(WEBHOOKS, {"metadata": {"name": "ending"}, "webhooks": [webhook]})
        yield service
        await lab.client.call("DELETE", f"{WEBHOOKS}/ending")


async def test_a_call_that_meets_the_end_of_a_replica_goes_to_another(lab, service, tls):
    def replica(name):
        return listening(refusing(name), "127.0.0.1", 0, tls=tls, draining=asyncio.Event())

    async def answer():
        try:
            await lab.client.call("POST", lab.pods_path, pod("p"), query={"dryRun": "All"})
        except ApiError as error:
            return str(error)
        return ""

    async with AsyncExitStack() as old, replica("the new") as new_port:
        service.port = await old.enter_async_context(replica("the old"))
        assert "answered by the old" in await eventually(answer)
        service.port = new_port
        service.called.clear()
        await old.aclose()
        assert "answered by the new" in await answer()
