"""The limiter's scenarios on a real card, and real programs under it."""

import subprocess
import sys
from importlib.util import find_spec

import pytest

from gpudeck.agent.hardware.kernel import limited_pids
from tests.limiter.scenarios import *  # noqa: F403
from tests.limiter.scenarios import MARGIN_MIB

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
    ran = subprocess.run(
        [sys.executable, "-c", program + TRIAL],
        env=rig.share(6144) | variables,
        capture_output=True,
        text=True,
    )
    assert ran.stdout == "refused, and then 100.0\n", ran.stderr


def test_nvidia_smi_shows_the_share(rig):
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    assert subprocess.check_output(query, env=rig.share(4096), text=True).strip() == "4096"


def test_a_context_is_charged_no_less_than_it_takes(rig):
    before_mib = rig.used_mib()
    free_mib, total_mib = rig.start(rig.share(4096))("memory()")
    assert 0 <= total_mib - free_mib - (rig.used_mib() - before_mib) <= MARGIN_MIB


def test_the_agent_sees_what_each_process_uses_and_which_has_the_limiter(rig, source):
    limited, plain = rig.start(rig.share(4096)), rig.start()
    assert plain("take(6144)") == 0
    seen = {each.pid: each for each in source.read(0).processes}
    assert seen[limited.process.pid].memory_mib < 1024 < 6144 < seen[plain.process.pid].memory_mib
    assert limited_pids() & seen.keys() == {limited.process.pid}
    assert source.read(0).utilisation_percent is not None
