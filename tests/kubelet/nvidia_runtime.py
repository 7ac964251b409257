"""Stands in for the part of NVIDIA's runtime that matters here.

A container whose NVIDIA_VISIBLE_DEVICES names anything gets the driver, which is the stand-ins
for NVML and CUDA. It is run with the driver's folder and then runc's arguments, before runc itself.
"""

import json
import sys
from pathlib import Path

driver, *arguments = sys.argv[1:]
path = Path(arguments[arguments.index("--bundle") + 1]) / "config.json"
config = json.loads(path.read_text())
variables = dict(each.split("=", 1) for each in config["process"]["env"])
if variables.get("NVIDIA_VISIBLE_DEVICES", "") not in ("", "void"):
    config["mounts"].append(
        {"destination": "/driver", "source": driver, "type": "bind", "options": ["rbind", "ro"]}
    )
    config["process"]["env"] += ["LD_LIBRARY_PATH=/driver", "STANDIN_NVML_STATE=/driver/state"]
    config["process"]["env"].append("STANDIN_CUDA_STATE=/dev/shm/cuda")
    path.write_text(json.dumps(config))
