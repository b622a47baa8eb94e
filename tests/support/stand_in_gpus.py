"""An `nvidia-smi` for a machine that has none. JAX still finds no GPU, and makes virtual devices in their place."""

import os

SCRIPT = """#!/bin/sh
case "$1" in
  --query-gpu=uuid,memory.total,memory.free,compute_mode) printf '{gpus}' ;;
  --query-compute-apps=gpu_uuid,pid) printf '{holders}' ;;
  --query-gpu=name,driver_version,compute_cap) printf '{model}' ;;
  *) exit 2 ;;
esac
"""


def gpu_environment(folder, gpus, free=81_000, mode="Default", holders=(), model="NVIDIA H100, 580.65.06, 9.0"):
    """The variables of a process whose cgroup has the GPUs numbered `gpus`, each with `free` of 81,559 MiB."""
    listed = "".join(f"GPU-{gpu}abc, 81559, {free}, {mode}\n" for gpu in gpus)
    held = "".join(f"GPU-{gpu}abc, {pid}\n" for gpu in gpus for pid in holders)
    folder.mkdir(exist_ok=True)
    program = folder / "nvidia-smi"
    program.write_text(SCRIPT.format(gpus=listed, holders=held, model=model))
    program.chmod(0o755)
    return {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}", "JAX_PLATFORMS": "cuda,cpu"}
