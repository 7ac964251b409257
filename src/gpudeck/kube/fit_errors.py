"""kube-scheduler's message on a pod that fits no node. It records its reasons nowhere else."""

import re
from collections import Counter


def without_preemption(message: str) -> str:
    """Drops what kube-scheduler adds to every message about its claims and its preemption."""
    message = re.sub(r"\. (no new claims to deallocate, )?preemption: .*", "", message)
    return message.removesuffix(".")


def nodes_by_message(message: str) -> Counter[str]:
    """Empty unless it is of the form `0/3 nodes are available: 2 one reason, 1 another`."""
    listing = re.fullmatch(r"0/\d+ nodes are available: (\d+ .*)", without_preemption(message))
    counts = (
        (each.partition(" ") for each in re.split(r", (?=\d+ )", listing[1])) if listing else ()
    )
    return Counter({text: int(count) for count, _, text in counts})


def fails_before_nodes(message: str) -> bool:
    """Whether it was refused for something that no node changes, such as a missing volume claim."""
    is_refusal = re.match(r"0/\d+ nodes are available: ", message) is not None
    return is_refusal and not nodes_by_message(message)


def lacks_only_host_room(message: str) -> bool:
    """Whether some node is short of CPU, memory or pod slots, and none of any other resource."""
    short = set(re.findall(r"\d (?:Insufficient|Too many) ([^\s,]*[^\s,.])", message))
    return bool(short) and short <= {"cpu", "memory", "pods"}
