"""What the limiter adds to an allocation and its free, and to a kernel launch.

The driver is the tests' stand-in, so only the difference means anything.

    python -m benchmarks.limiter
"""

import os
import statistics
import subprocess
import tempfile
from pathlib import Path

from gpudeck.limiter.launching import limited
from tests.limiter.standin import build_cuda, compile_c

_ROUNDS = 7
_PROGRAM = """
#include <cuda.h>
#include <stdio.h>
#include <time.h>
static double now_us(void) {
    struct timespec now;
    return clock_gettime(CLOCK_MONOTONIC, &now), now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}
#define TIME(name, times, calls) { \\
    double start = now_us(); \\
    for (int n = 0; n < times; n++) if (calls) return 1; \\
    printf("%s:%f\\n", name, (now_us() - start) / times); }
int main(void) {
    CUcontext context;
    CUdeviceptr kept, held;
    if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context)) return 1;
    TIME("cuMemAlloc and its free", 20000, cuMemAlloc(&held, 1 << 21) || cuMemFree(held))
    if (cuMemAllocAsync(&kept, 1, NULL)) return 1;
    TIME("cuMemAllocAsync from a pool's cache, and its free", 20000,
         cuMemAllocAsync(&held, 512, NULL) || cuMemFreeAsync(held, NULL))
    TIME("cuLaunchKernel", 5000000, cuLaunchKernel(0, 1, 1, 1, 1, 1, 1, 0, NULL, NULL, NULL))
}
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        program = compile_c(folder / "program", build_cuda(folder), source=_PROGRAM)
        plain = os.environ | {"LD_LIBRARY_PATH": name, "STANDIN_CUDA_STATE": f"{name}/state"}
        environments = (plain, limited(plain, folder, 4096))
        times_us: dict[str, tuple[list[float], list[float]]] = {}
        for _ in range(_ROUNDS):
            for side, environment in enumerate(environments):
                printed = subprocess.check_output([program], env=environment, text=True)
                for call, _, time_us in (line.partition(":") for line in printed.splitlines()):
                    times_us.setdefault(call, ([], []))[side].append(float(time_us))
    for call, sides in times_us.items():
        without, under = map(statistics.median, sides)
        print(f"{call}: {without:.3f} µs without, {under:.3f} µs with the limiter")


if __name__ == "__main__":
    main()
