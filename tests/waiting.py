import asyncio
import os

# Generous, since tests never assert speed. It is well under the five minutes after which
# kube-scheduler retries a pod by itself, so a lost wake-up still fails.
PATIENCE_SECONDS = float(os.environ.get("GPUDECK_TEST_PATIENCE", 90))


async def eventually(look, what="it"):
    """The first result of `look` that is true. A failed assertion in it counts as false."""
    deadline = asyncio.get_running_loop().time() + PATIENCE_SECONDS
    while True:
        try:
            if found := await look():
                return found
            raise AssertionError(f"{what} did not happen")
        except AssertionError:
            if asyncio.get_running_loop().time() > deadline:
                raise
        await asyncio.sleep(0.1)
