"""The workbench for sharded training in JAX. Importing it touches no device."""

import os

import lazy_loader

# The names in __init__.pyi load on first use, so that steering a run from the command line does not wait for JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# JAX's CUDA plugin, which the extra gpu-compiler installs, looks for CUDA's libraries even where it will not use them,
# logs a traceback, and does not load. These are the files by which JAX itself tells that there is a GPU.
if not any(map(os.path.exists, ("/dev/nvidia0", "/dev/nvidiactl", "/dev/dxg"))):
    os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")
