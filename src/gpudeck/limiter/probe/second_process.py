"""A second process in the probe's container, which holds some memory until it is killed.

It prints one line: the MiB that it then sees free, or else what went wrong.
"""

import signal
import sys

from gpudeck.limiter.probe.allocations import take_linear
from gpudeck.limiter.probe.card import Card
from gpudeck.limiter.probe.progress import Failure


def main(mib: int) -> None:
    try:
        card = Card()
        take_linear(card, mib)
        print(card.free_mib(), flush=True)
    except Failure as failure:
        print(failure, flush=True)
    signal.pause()


if __name__ == "__main__":
    main(int(sys.argv[1]))
