import ssl

import aiohttp
import pytest

from tests.kubelet.conftest import VALUES, real_pod

PORTS = {
    "webhook": 18443,
    "status": 18080,
    "extender": 18765,
    "proxy": 18766,
    "kubeScheduler": 18259,
}


async def test_on_the_hosts_network_pods_are_placed_and_nobody_else_can_bind(lab):
    site = lab.site
    own = {"hostNetwork": True, "ports": PORTS}
    await site.install(scheduler=VALUES["scheduler"] | own)
    (replica,) = await site.own_pods("scheduler")
    assert replica["status"]["podIP"] == replica["status"]["hostIP"]
    await lab.create(real_pod("placed", "1Gi", options={"cards": "2"}))
    assert await lab.cards_inside("placed") == [site.cards[2].uuid]

    # The tests run on the node's network, as another hostNetwork pod would.
    extender, webhook = f"127.0.0.1:{PORTS['extender']}", replica["status"]["podIP"]
    async with aiohttp.ClientSession() as session:
        for scheme in ("http", "https"):
            with pytest.raises((aiohttp.ClientConnectionError, ssl.SSLError)) as raised:
                await session.post(f"{scheme}://{extender}/bind", json={}, ssl=False)
            assert not isinstance(raised.value.__cause__, ConnectionRefusedError)
        for route, status in (("bind", 404), ("peer/bind", 404), ("peer/digest", 401)):
            url = f"https://{webhook}:{PORTS['webhook']}/{route}"
            async with session.post(url, json={}, ssl=False) as response:
                assert response.status == status
