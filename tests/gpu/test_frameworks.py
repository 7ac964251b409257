"""Real programs under the limiter, on a real card."""

import sys
from importlib.util import find_spec

import pytest

from tests.gpu.timeouts import run

# Each defines `total_mib`, `take(mib)`, which returns a working array, and `Refusal`.
TORCH = """
import torch
total_mib, Refusal = torch.cuda.mem_get_info()[1] >> 20, torch.cuda.OutOfMemoryError
take = lambda mib: torch.ones(mib << 18, device="cuda")
"""
TORCH_GRAPH = f"""{TORCH}
graph, source = torch.cuda.CUDAGraph(), take(4)
with torch.cuda.graph(graph):
    doubled = source * 2
graph.replay()
assert float(doubled[0]) == 2
"""
JAX = """
import jax, jax.numpy
stats = jax.devices()[0].memory_stats()
# It takes three quarters of the card at the start.
total_mib, Refusal = round(stats["bytes_limit"] / 0.75 / 2**28) * 256, RuntimeError
take = lambda mib: jax.numpy.ones(mib << 18).block_until_ready()
"""
CUPY = """
import cupy
total_mib = cupy.cuda.runtime.memGetInfo()[1] >> 20
Refusal = cupy.cuda.memory.OutOfMemoryError, cupy.cuda.runtime.CUDARuntimeError
take = lambda mib: cupy.ones(mib << 18, "f4")
"""
TRIAL = """
assert total_mib == 6144, total_mib
for _ in range(3):
    assert float(take(1024)[:100].sum()) == 100
try:
    take(7168)
except Refusal:
    print("refused, and then", float(take(512)[:100].sum()))
"""
PROGRAMS = {
    "torch": (TORCH, {}),
    "torch-expandable": (TORCH, {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}),
    "torch-async": (TORCH, {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}),
    "torch-graph": (TORCH_GRAPH, {}),
    "jax": (
        JAX,
        {"XLA_PYTHON_CLIENT_PREALLOCATE": "true", "XLA_PYTHON_CLIENT_MEM_FRACTION": ".75"},
    ),
    "cupy": (CUPY, {}),
    "cupy-async": (CUPY + "cupy.cuda.set_allocator(cupy.cuda.MemoryAsyncPool().malloc)", {}),
    "cupy-managed": (CUPY + "cupy.cuda.set_allocator(cupy.cuda.malloc_managed)", {}),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_framework_sizes_itself_to_the_share_and_survives_a_refusal(rig, name):
    if not find_spec(package := name.partition("-")[0]):
        pytest.skip(f"it needs {package}")
    program, variables = PROGRAMS[name]
    ran = run([sys.executable, "-c", program + TRIAL], rig.share(6144) | variables)
    assert ran.stdout == "refused, and then 100.0\n", ran.stderr
