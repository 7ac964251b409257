"""A mix of pods for the speed benchmarks: shares of several sizes, and whole cards."""

import random
from typing import Any

# Limits, CPU in thousandths, and how common the shape is.
_SHAPES = [
    *(
        ({"gpudeck.io/memory": f"{gib}Gi"}, cpu, 3)
        for gib in (2, 4, 6, 10, 14, 24)
        for cpu in (500, 1000, 2000)
    ),
    ({"gpudeck.io/gpu": "1"}, 4000, 8),
    ({"gpudeck.io/gpu": "2"}, 8000, 1),
]


def pod(number: int, chance: random.Random, limits: dict[str, str] | None = None) -> dict[str, Any]:
    """`limits` takes the place of the shape's GPU resource."""
    own, cpu_milli, _ = chance.choices(_SHAPES, [weight for *_, weight in _SHAPES])[0]
    resources = {
        "limits": own if limits is None else limits,
        "requests": {"cpu": f"{cpu_milli}m", "memory": "4Gi"},
    }
    return {
        "metadata": {"name": f"pod-{number}", "namespace": "default"},
        "spec": {"containers": [{"name": "main", "image": "cuda-app", "resources": resources}]},
    }
