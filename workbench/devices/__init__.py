"""What programs run on: this process's devices, groups of processes, chips' figures, and GPUs to compile for."""
