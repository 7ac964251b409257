import asyncio
import time

import pytest

from gpudeck.agent.hardware.polling import Poller
from gpudeck.agent.hardware.simulated import SimulatedSource


@pytest.mark.parametrize("turns", range(1, 9))
async def test_a_poll_stops_when_cancelled_even_as_the_driver_answers(turns):
    poller = Poller(SimulatedSource([]), timeout_s=60)

    async def poll_for_ever():
        while True:
            await poller.poll()

    polling = asyncio.create_task(poll_for_ever())
    for _ in range(turns):
        await asyncio.sleep(0)
        # It blocks the loop, so that the driver's thread has answered by the next turn.
        time.sleep(0.01)
    polling.cancel()
    await asyncio.wait([polling], timeout=5)
    assert polling.cancelled()
