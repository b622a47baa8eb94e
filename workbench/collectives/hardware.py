"""Chips, and the latency-plus-bandwidth model of a collective."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from workbench.errors import WorkbenchError, suggest


def received_fraction(kind: str, devices: int) -> float:
    """Returns the share of the whole array that a device receives: nccl-tests' bus bandwidth factor."""
    if kind == "collective-permute":
        return 1.0
    return (2 if kind == "all-reduce" else 1) * (devices - 1) / devices


@dataclasses.dataclass(frozen=True)
class Hardware:
    """One chip's figures.

    Attributes:
      flops: bfloat16 FLOP/s.
      memory: Bytes.
      memory_bandwidth: Bytes/s.
      link_bandwidth: Bytes/s that a chip can receive during a collective along one mesh axis.
      latency: Seconds per hop.
      node_size: How many chips share those links. None for a torus that spans the mesh.
      network_bandwidth: Bytes/s into a whole node, for groups that leave it.
      virtual: Whether it is a slice of a CPU, for which XLA compiles differently.
    """

    name: str
    flops: float
    memory: float
    memory_bandwidth: float
    link_bandwidth: float
    latency: float = 1e-6
    node_size: int | None = None
    network_bandwidth: float | None = None
    virtual: bool = False

    def __post_init__(self) -> None:
        for name in ("flops", "memory", "memory_bandwidth", "link_bandwidth"):
            if not isinstance(value := getattr(self, name), int | float) or not value > 0:
                raise WorkbenchError(f"The hardware's {name} must be a positive number, not {value!r}.")

    def seconds(self, received: float, calls: int, devices: int, span: int) -> float:
        """Returns the time of `calls` ring passes among `devices` chips that lie within `span` consecutive ones."""
        bandwidth = self.link_bandwidth
        if self.node_size and self.network_bandwidth and span > self.node_size:
            groups_per_node = min(self.node_size, span // devices)  # they share the node's network
            bandwidth = min(bandwidth, self.network_bandwidth / groups_per_node)
        return received / bandwidth + calls * self.latency * (devices - 1)


# TPU and H100 figures are from "How to Scale Your Model" (jax-ml/scaling-book); a TPU ring uses two links.
# MI300X figures are from AMD's RCCL/xGMI blog and ScalarLM's. GPU latency and the MI300X's network are assumptions.
CHIPS = {
    "v5e": Hardware("TPU v5e", 1.97e14, 16e9, 8.1e11, 2 * 4.5e10),
    "v5p": Hardware("TPU v5p", 4.59e14, 96e9, 2.8e12, 2 * 9e10),
    "v6e": Hardware("TPU v6e", 9.2e14, 32e9, 1.6e12, 2 * 9e10),
    "h100": Hardware("H100", 9.9e14, 80e9, 3.35e12, 4.5e11, 2e-6, 8, 4e11),
    "mi300x": Hardware("MI300X", 1.3e15, 192e9, 5.3e12, 7 * 6.4e10, 2e-6, 8, 4e11),
    "cpu": Hardware("virtual CPU devices (assumed figures)", 4e10, 2e9, 2e9, 5e8, 2e-5, virtual=True),
}


def find_hardware(hardware: str | Hardware | Mapping[str, Any]) -> Hardware:
    """Returns a chip by name, such as "h100" or "TPU v5e", or from the user's own figures."""
    if isinstance(hardware, Hardware):
        return hardware
    if isinstance(hardware, Mapping):
        try:
            return Hardware(**{"name": "your hardware", **hardware})
        except TypeError as error:
            raise WorkbenchError(f"These are not a chip's figures: {error}.") from None
    name = str(hardware).lower().removeprefix("tpu").strip(" -_")
    if name not in CHIPS:
        raise WorkbenchError(f"Unknown hardware {hardware!r}. {suggest(name, CHIPS)}")
    return CHIPS[name]
