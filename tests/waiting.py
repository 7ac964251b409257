import asyncio
import os

# The patience is generous, since tests never assert speed. It is well under the five minutes
# after which kube-scheduler retries a pod by itself, so a lost wake-up still fails.
PATIENCE_SECONDS = float(os.environ.get("GPUDECK_TEST_PATIENCE", 90))
# Most outcomes take milliseconds. During a long wait, frequent looks would only use up the CPU.
_FIRST_PAUSE_SECONDS = 0.02
_LONGEST_PAUSE_SECONDS = 0.25


async def eventually(look, what="it"):
    """Returns the first true result of `look`. A failed assertion in `look` counts as false."""
    deadline_s = asyncio.get_running_loop().time() + PATIENCE_SECONDS
    pause_s = _FIRST_PAUSE_SECONDS
    while True:
        try:
            if result := await look():
                return result
            raise AssertionError(f"{what} did not happen")
        except AssertionError:
            if asyncio.get_running_loop().time() > deadline_s:
                raise
        await asyncio.sleep(pause_s)
        pause_s = min(1.3 * pause_s, _LONGEST_PAUSE_SECONDS)
