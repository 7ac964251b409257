"""Each fault breaks something, waits, and mends it."""

import asyncio
import os
import signal
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime, timedelta

import aiohttp
from aiohttp import web

from gpudeck.admission.certificates.issuing import Keyring, issue
from gpudeck.agent.hardware.source import SourceError
from gpudeck.kube.objects import Secret
from gpudeck.sandbox.controlplane import answers
from tests.faults.rig import STEADY_NODES
from tests.waiting import eventually

_KEYS = "/api/v1/namespaces/gpudeck/secrets/gpudeck-keys"


async def _a_while(chance, most_s=2.0):
    await asyncio.sleep(chance.uniform(most_s / 4, most_s))


async def _pause(process, seconds):
    os.kill(pid := process.pid, signal.SIGSTOP)
    await asyncio.sleep(seconds)
    os.kill(pid, signal.SIGCONT)


async def _kill(rig, process):
    await process.stop()
    process.start()
    await eventually(lambda: answers(rig.client, "/readyz"), "the API server's return")


@contextmanager
def _relays(rig, *, of_proxies=False, **faults):
    """Gives each replica's own calls, or the calls that its proxy passes on."""
    callers = [each.relay.proxied if of_proxies else each.relay for each in rig.pods]
    before = [{name: getattr(calls, name) for name in faults} for calls in callers]
    for calls in callers:
        vars(calls).update(faults)
    yield callers
    for calls, usual in zip(callers, before, strict=True):
        vars(calls).update(usual)
        calls.requests.clear()


async def kill_extender(rig, chance):
    """gpudeck alone. Its kube-scheduler lives on, and has to list the pods again."""
    leader = await rig.leader()
    await leader.read_metrics()
    await _kill(rig, leader.replica.process)


async def kill_kube_scheduler(rig, chance):
    with rig.outage():
        await _kill(rig, (await rig.leader()).replica.kube_scheduler)


async def pause_kube_scheduler(rig, chance):
    await _pause((await rig.leader()).replica.kube_scheduler, chance.uniform(1, 4))


async def change_leader(rig, chance):
    """The leader loses its Lease and lives on, so it has to withdraw the pods that it showed."""
    leader = await rig.leader()
    other = next(each for each in rig.pods if each is not leader)

    async def refuse_renewals(request, forward):
        return web.Response(status=503) if "/leases" in request.path else await forward()

    leader.relay.intercept = refuse_renewals
    await eventually(lambda: answers(other.replica.status, "/leading"), "a takeover")
    leader.relay.intercept = None


async def restart_replica(rig, chance, pod=None):
    pod = pod or chance.choice(rig.pods)
    with rig.outage():
        await pod.stop(signal.SIGTERM)
        await pod.start()


async def pause_leader(rig, chance):
    """With its Bindings in flight, until the other has taken over and given their cards away."""
    leader, is_over = await rig.leader(), asyncio.Event()
    other = next(each for each in rig.pods if each is not leader)

    async def hold_bindings(request, forward):
        if request.path.endswith("/binding"):
            await is_over.wait()
        return await forward()

    with rig.outage():
        leader.relay.intercept = hold_bindings
        await asyncio.sleep(0.5)
        os.kill(leader.replica.process.pid, signal.SIGSTOP)
        await eventually(lambda: answers(other.replica.status, "/leading"), "a takeover")
        await _a_while(chance)
        is_over.set()
        leader.relay.reset()
        os.kill(leader.replica.process.pid, signal.SIGCONT)


async def pause_replica(rig, chance):
    await _pause(chance.choice(rig.pods).replica.process, chance.uniform(0.5, 3))


async def kill_agent(rig, chance):
    await _kill(rig, rig.agent)


async def pause_agent(rig, chance):
    await _pause(rig.agent, chance.uniform(1, 8))


async def kill_api_server(rig, chance):
    with rig.outage():
        await _kill(rig, rig.plane.api_server)


async def pause_api_server(rig, chance):
    await _pause(rig.plane.api_server, chance.uniform(0.5, 4))


async def kill_etcd(rig, chance):
    with rig.outage():
        await _kill(rig, rig.plane.etcd)


async def pause_etcd(rig, chance):
    await _pause(rig.plane.etcd, chance.uniform(0.5, 4))


async def cut_watches(rig, chance, fault="watches_are_down", *, of_proxies=False):
    with _relays(rig, of_proxies=of_proxies, **{fault: True}) as callers:
        for calls in callers:
            calls.cut_watches()
        await _a_while(chance)


async def expire_watches(rig, chance):
    await cut_watches(rig, chance, "watches_are_expired")


async def delay_watches(rig, chance):
    with _relays(rig, watch_delay_s=chance.uniform(0.5, 2)):
        await _a_while(chance, 3)


async def cut_proxied_watches(rig, chance):
    """The API server answers again at once, so that the proxy has to resume each watch."""
    for _ in range(3):
        for each in rig.pods:
            each.relay.proxied.cut_watches()
        await _a_while(chance, 1.5)


async def tear_proxied_watches(rig, chance):
    with _relays(rig, of_proxies=True, watches_are_torn=True):
        await _a_while(chance, 1)


async def expire_proxied_watches(rig, chance):
    await cut_watches(rig, chance, "watches_are_expired", of_proxies=True)


async def stall_proxied_watches(rig, chance):
    """The stall is long enough for the proxy to give its watch of pods up."""
    with ExitStack() as stack:
        for each in rig.pods:
            stack.enter_context(each.relay.proxied.watches_held())
        await asyncio.sleep(chance.uniform(4, 5))


async def lose_binding_replies(rig, chance):
    """Some of the Bindings have landed by then, and some land later."""

    async def lose(request, forward):
        if not request.path.endswith("/binding"):
            return await forward()
        if chance.random() < 0.5:
            await forward()
            request.transport.close()
        else:
            request.transport.close()
            await _a_while(chance, 1)
            with suppress(aiohttp.ClientError):
                await forward()
        return web.Response(status=504)

    with _relays(rig, intercept=lose):
        await _a_while(chance, 3)


async def throttle(rig, chance):
    async def refuse(request, forward):
        if chance.random() < 0.5:
            return web.Response(status=429, headers={"Retry-After": "1"})
        return await forward()

    with _relays(rig, intercept=refuse):
        await _a_while(chance, 3)


async def rotate_certificate(rig, chance):
    now = datetime.now(UTC)
    keyring = Keyring.read((await rig.client.get(_KEYS, Secret)).data)
    if not keyring.coming:
        pair = issue(["127.0.0.1"], now=now, lifetime=timedelta(days=90))
        await rig.client.patch(_KEYS, {"data": keyring.offered(pair, now).write()})


def _simulated_node(rig, chance):
    with_cards = {name for name, each in rig.nodes.items() if each.cards}
    return chance.choice(sorted(with_cards - STEADY_NODES))


async def recreate_node(rig, chance):
    name = _simulated_node(rig, chance)
    await rig.box.nodes.remove(name)
    await _a_while(chance)
    await rig.box.nodes.add(rig.nodes[name])


async def fail_card(rig, chance):
    cards = rig.box.nodes.sources[_simulated_node(rig, chance)].cards
    index = chance.randrange(len(cards))
    sound, cards[index] = cards[index], SourceError("GPU is lost")
    await asyncio.sleep(2.5)
    cards[index] = sound


RESTARTS = [kill_extender, restart_replica]
OF_THE_PROXY = [
    *(cut_proxied_watches, tear_proxied_watches, expire_proxied_watches, stall_proxied_watches),
    *(kill_kube_scheduler, pause_kube_scheduler, change_leader),
]
OF_THE_NETWORK = [cut_watches, expire_watches, delay_watches, lose_binding_replies, throttle]
OTHERS = [
    *(pause_leader, pause_replica, kill_agent, pause_agent),
    *(kill_api_server, pause_api_server, kill_etcd, pause_etcd),
    *(rotate_certificate, recreate_node, fail_card),
]
