"""The published figures of chips, the time that work takes on them, and the options of XLA that they need."""

import dataclasses
import math
import numbers
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from workbench.arguments import check_choice, check_flag, check_number, check_whole, wrong_type
from workbench.errors import WorkbenchError, suggest

GPU_MEMORY_SHARE = 0.95  # the rest is for CUDA's context and for libraries such as NCCL
_OVERLAP = {"xla_gpu_enable_latency_hiding_scheduler": True}
DOUBLES_LOOPS = "xla_gpu_enable_while_loop_double_buffering"
_LAYER_BYTES = 2**31  # a layer of Llama-70B has 1.7 GB in bfloat16
_ONE_COLLECTIVE_A_LAYER = {
    f"xla_gpu_{kind}_combine_threshold_bytes": _LAYER_BYTES for kind in ("all_gather", "reduce_scatter", "all_reduce")
}


def received_fraction(kind: str, devices: int) -> float:
    """Returns the share of the whole array that a device receives: nccl-tests' bus bandwidth factor."""
    if kind in ("collective-permute", "ragged-all-to-all"):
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
      float32_flops: FLOP/s of float32 products at JAX's default precision. By default, half of `flops`.
      links: If `link_bandwidth` adds up so many links to different peers, a small group can use only some.
        None where a switch gives any two chips all of it.
      platform: JAX's name for the kind of chip, "gpu" or "tpu".
      fused_attention: Whether JAX has a fused attention kernel for it.
      product_efficiency, attention_efficiency: The share of `flops` that large products reach, and attention.
      memory_efficiency, link_efficiency: The shares of the bandwidths that are reached.
        docs/estimates.md gives their sources.
      float8_flops: FLOP/s of products with 8-bit factors. By default, `flops`.
      call_latency, network_latency: Seconds for each collective, and for each hop from one node to another.
      kernel_latency, cores: Seconds for each kernel, and among how many cores a product's tiles are shared out.
      all_to_all_latency: Seconds for each all-to-all, if that is more than `call_latency`.
      overlap_slowdown: How many times as long a kernel takes while a collective runs beside it.
      grouped_efficiency, grouped_gradient_efficiency: The share of `flops` that a GPU's kernel for experts reaches, and
        the kernel for their weights' gradient. None where it has no such kernels.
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
    float32_flops: float | None = None
    links: int | None = None
    platform: str = "gpu"
    fused_attention: bool = True
    product_efficiency: float = 0.77
    attention_efficiency: float = 0.45
    memory_efficiency: float = 0.9
    link_efficiency: float = 0.74
    float8_flops: float | None = None
    call_latency: float = 0.0
    network_latency: float = 0.0
    kernel_latency: float = 0.0
    cores: int | None = None
    all_to_all_latency: float = 0.0
    overlap_slowdown: float = 1.0
    grouped_efficiency: float | None = None
    grouped_gradient_efficiency: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise wrong_type("The hardware's name", "text", self.name)
        if isinstance(self.node_size, int | float) and self.node_size in (0, math.inf):  # no node bounds the links
            object.__setattr__(self, "node_size", None)
        required = ("flops", "memory", "memory_bandwidth", "link_bandwidth")
        optional = ("float32_flops", "float8_flops", "links", "node_size", "cores")
        given = [name for name in optional if getattr(self, name) is not None]
        shares = self._shares()
        for name in (*required, *given, *shares):
            value = getattr(self, name)
            if not isinstance(value, numbers.Real) or isinstance(value, bool) or not float(value) > 0:
                raise WorkbenchError(f"The hardware's {name} must be a positive number, not {value!r}.")
            if name in shares and float(value) > 1:
                raise WorkbenchError(f"The hardware's {name} is a share of the peak, at most 1, not {value!r}.")
        if self.node_size is not None:
            size = int(self.node_size) if self.node_size % 1 == 0 else self.node_size
            object.__setattr__(self, "node_size", check_whole("The hardware's node_size", size))
        if self.network_bandwidth not in (None, math.inf):
            check_number("The hardware's network_bandwidth", self.network_bandwidth, least=0)
        for name in ("latency", "call_latency", "network_latency", "kernel_latency", "all_to_all_latency"):
            check_number(f"The hardware's {name}", getattr(self, name), least=0)
        check_number("The hardware's overlap_slowdown", self.overlap_slowdown, least=1)
        check_flag("The hardware's virtual", self.virtual)
        check_flag("The hardware's fused_attention", self.fused_attention)
        check_choice("platform", self.platform, ("gpu", "tpu", "cpu"))
        if self.virtual:
            object.__setattr__(self, "platform", "cpu")

    def _shares(self) -> list[str]:
        """Returns the names of the figures that are shares of a peak."""
        grouped = [name for name in ("grouped_efficiency", "grouped_gradient_efficiency") if getattr(self, name)]
        return ["product_efficiency", "attention_efficiency", "memory_efficiency", "link_efficiency", *grouped]

    @property
    def usable_memory(self) -> float:
        """The bytes that a run's arrays can have."""
        return self.memory * GPU_MEMORY_SHARE if self.platform == "gpu" else self.memory

    def at_peak(self) -> "Hardware":
        """Returns the chip as its data sheet has it, so that the times that it gives are lower bounds."""
        shares = self._shares()
        delays = ("call_latency", "network_latency", "kernel_latency", "all_to_all_latency")
        ideal: dict[str, Any] = dict.fromkeys((*shares, "overlap_slowdown"), 1.0) | dict.fromkeys(delays, 0.0)
        return dataclasses.replace(self, **ideal)

    def product_rate(self, itemsize: int) -> float:
        """Returns the peak FLOP/s of matrix products whose factors have `itemsize` bytes."""
        if itemsize == 1:
            return self.float8_flops or self.flops
        return self.flops if itemsize <= 2 else self.float32_flops or self.flops / 2

    def product_seconds(self, flops: float, itemsize: int) -> float:
        return flops / self.product_rate(itemsize) / self.product_efficiency

    def attention_seconds(self, flops: float, itemsize: int = 2) -> float:
        return flops / self.product_rate(itemsize) / self.attention_efficiency

    def grouped_seconds(self, flops: float, of_weights: bool = False) -> float:
        """Returns the time of the experts' grouped products, or of those that give their weights' gradient."""
        share = self.grouped_gradient_efficiency if of_weights else self.grouped_efficiency
        return flops / self.flops / (share or self.product_efficiency)

    def memory_seconds(self, streamed: float) -> float:
        return streamed / self.memory_bandwidth / self.memory_efficiency

    def unhidden_seconds(self, on_links: float, on_chip: float) -> float:
        """Returns what collectives add to the work beside which they run. They slow it down, and may outlast it."""
        return on_links - min(on_links / self.overlap_slowdown, on_chip)

    def usable_bandwidth(self, devices: int) -> float:
        """Returns the bytes/s that a chip can receive from a group of so many neighbours, itself among them."""
        return self.link_bandwidth * (min(1, max(1, devices - 1) / self.links) if self.links else 1)

    def seconds(self, received: float, calls: float, devices: int, span: int) -> float:
        """Returns the time of `calls` ring passes among `devices` chips that lie within `span` consecutive ones."""
        leaves_node = self.node_size is not None and span > self.node_size
        rings_per_node = min(self.node_size or 1, span // devices) if leaves_node else 0
        nodes = min(devices, math.ceil(span / (self.node_size or 1))) if leaves_node else 1
        return self._transfer_seconds(received, devices, rings_per_node) + calls * self._ring_latency(devices, nodes)

    def all_to_all_seconds(self, received: float, calls: float, devices: int, span: int) -> float:
        """As `seconds`, but each chip hears directly from all the others, and so from all those outside its node."""
        node = min(span, self.node_size or span)
        in_node = max(1, node * devices // span)
        crossings = node * (devices - in_node) / (devices - 1)
        return self._transfer_seconds(received, devices, crossings) + calls * self._direct_latency(crossings)

    def collective_seconds(self, kind: str, received: float, groups: np.ndarray) -> float:
        """Returns the time of one collective. Rows of `groups` hold mesh positions, which fill one node at a time."""
        size = groups.shape[1]
        nodes = groups // (self.node_size or groups.max() + 1)
        if kind == "collective-permute":
            crossings = np.bincount(nodes[:, 1], nodes[:, 0] != nodes[:, 1]).max()
            return float(self._transfer_seconds(received, size, crossings) + self._direct_latency(crossings))
        members = np.apply_along_axis(np.bincount, 1, nodes, minlength=nodes.max() + 1)  # [group, node]
        if kind == "all-to-all":  # each member hears directly from all those outside its node
            crossings = (members * (size - members)).sum(0).max() / (size - 1)
            latency = self._direct_latency(crossings)
        else:  # a ring enters each of its nodes once
            crossings = ((members > 0) & (members < size)).sum(0).max()
            latency = (2 if kind == "all-reduce" else 1) * self._ring_latency(size, int((members > 0).sum(1).max()))
        return float(self._transfer_seconds(received, size, crossings) + latency)

    def _ring_latency(self, devices: int, nodes: int) -> float:
        between_nodes = min(devices - 1, nodes) if nodes > 1 else 0
        slower = max(0, self.network_latency - self.latency)
        return self.call_latency + (devices - 1) * self.latency + between_nodes * slower

    def _direct_latency(self, crossings: float) -> float:
        hop = max(self.latency, self.network_latency if crossings else 0)
        return max(self.call_latency, self.all_to_all_latency) + hop

    def _transfer_seconds(self, received: float, devices: int, crossings: float) -> float:
        """The slower of a chip's links, and the network of a node that takes in `crossings` times a chip's bytes."""
        over_network = received * crossings / self.network_bandwidth if self.network_bandwidth else 0
        return max(received / self.usable_bandwidth(devices), over_network) / self.link_efficiency


def _tpu(name: str, flops: float, memory: float, memory_bandwidth: float, link: float) -> Hardware:
    """A ring on the torus uses two links. By default, a float32 product is one bfloat16 pass, at the full rate."""
    return Hardware(name, flops, memory, memory_bandwidth, 2 * link, float32_flops=flops, links=2, platform="tpu")


def _gpu(name: str, *figures: float, network: float, rates: Mapping[str, Any], **others: Any) -> Hardware:
    """`figures` are FLOP/s, memory and the two bandwidths. The hops' latencies are those of NCCL's model of a ring."""
    flops, memory, memory_bandwidth, link = figures
    shared: dict[str, Any] = {"network_latency": 14e-6, "overlap_slowdown": _OVERLAP_SLOWDOWN}
    return Hardware(name, flops, memory, memory_bandwidth, link, 2e-6, 8, network, **shared, **rates, **others)


def _rates(product: float, kernel_us: float, link: float, call_us: float, all_to_all_us: float) -> dict[str, float]:
    latencies = {"kernel_latency": kernel_us, "call_latency": call_us, "all_to_all_latency": all_to_all_us}
    return {"product_efficiency": product, "link_efficiency": link} | {key: us / 1e6 for key, us in latencies.items()}


# docs/estimates.md gives the sources. benchmarks/rates.py derives these rates from OpenXLA's measurements.
_H100_RATES = _rates(0.77, 6.2, 0.74, 11.4, 29.8)
_B200_RATES = _rates(0.63, 6.2, 0.64, 21.6, 35.9)
_MI300X_RATES = _rates(0.36, 6.0, 0.64, 14.8, 18.7)
_MI355X_RATES = _rates(0.39, 5.3, 0.76, 85.6, 162.1)
_OVERLAP_SLOWDOWN = 2.3  # of products beside a collective, in NVIDIA's trace of MaxText on 4 H100s
_GROUPED_RATES = {"grouped_efficiency": 428 / 990, "grouped_gradient_efficiency": 108 / 990}  # Tokamax's, on an H100
_HOPPER: dict[str, Any] = {
    "network": 4e11,
    "rates": _H100_RATES | _GROUPED_RATES,
    "cores": 132,
    "float8_flops": 1.98e15,
}
_OVER_PCIE: dict[str, Any] = {"network": 1.25e10, "rates": _H100_RATES}
_AMD: dict[str, Any] = {"network": 4e11, "links": 7, "fused_attention": False}
CHIPS = {
    "v5e": _tpu("TPU v5e", 1.97e14, 17.2e9, 8.1e11, 4.5e10),
    "v5p": _tpu("TPU v5p", 4.59e14, 103e9, 2.8e12, 9e10),
    "v6e": _tpu("TPU v6e", 9.2e14, 34.4e9, 1.6e12, 9e10),
    "t4": _gpu(
        "T4", 6.5e13, 16.1e9, 3.2e11, 1.6e10, cores=40, float32_flops=8.1e12, fused_attention=False, **_OVER_PCIE
    ),
    "l4": _gpu("L4", 1.21e14, 24.2e9, 3e11, 3.2e10, cores=58, float8_flops=2.42e14, **_OVER_PCIE),
    "a100-40gb": _gpu("A100 40GB", 3.1e14, 42.4e9, 1.555e12, 3e11, network=2e11, rates=_H100_RATES, cores=108),
    "a100": _gpu("A100", 3.1e14, 85.1e9, 2.0e12, 3e11, network=2e11, rates=_H100_RATES, cores=108),
    "h100": _gpu("H100", 9.9e14, 85.5e9, 3.35e12, 4.5e11, **_HOPPER),
    "h200": _gpu("H200", 9.9e14, 150.8e9, 4.8e12, 4.5e11, **_HOPPER),
    "b200": _gpu(
        "B200", 2.25e15, 191.5e9, 7.7e12, 9e11, network=4e11, rates=_B200_RATES, cores=148, float8_flops=4.5e15
    ),
    "mi300x": _gpu(
        "MI300X", 1.3e15, 206.1e9, 5.3e12, 4.48e11, rates=_MI300X_RATES, cores=304, float8_flops=2.6e15, **_AMD
    ),
    "mi355x": _gpu(
        "MI355X", 2.5e15, 309.2e9, 8e12, 5.376e11, rates=_MI355X_RATES, cores=256, float8_flops=5e15, **_AMD
    ),
    "cpu": Hardware("virtual CPU devices (assumed figures)", 4e10, 2e9, 2e9, 5e8, 2e-5, virtual=True),
}
# JAX's `device_kind` of each. PCIe and NVL cards have other figures than the SXM parts.
_DEVICE_KINDS = {
    "v5e": r"TPU v5( [Ll]ite|e)",
    "v5p": r"TPU v5p?",
    "v6e": r"TPU v6( [Ll]ite|e)",
    "t4": r"Tesla T4",
    "l4": r"NVIDIA L4",
    "a100-40gb": r"NVIDIA A100-SXM4-40GB",
    "a100": r"NVIDIA A100-SXM4-80GB",
    "h100": r"NVIDIA H100 80GB HBM3",
    "h200": r"NVIDIA H200( 141GB HBM3e)?",
    "b200": r"NVIDIA B200",
    "mi300x": r"AMD Instinct MI300X.*",
    "mi355x": r"AMD Instinct MI355X.*",
}


def chip_of(device_kind: str) -> Hardware | None:
    """Returns the figures of a device, or None if there are no published ones here, as for a CPU."""
    return next((CHIPS[name] for name, pattern in _DEVICE_KINDS.items() if re.fullmatch(pattern, device_kind)), None)


def chip_name(text: object) -> str:
    """Returns "v5e" for "TPU v5e", and "h100" for "NVIDIA H100"."""
    return re.sub(r"^\s*(tpu|nvidia|amd)?[ _-]*", "", str(text).lower()).strip()


def find_hardware(hardware: str | Hardware | Mapping[str, Any]) -> Hardware:
    """Returns a chip by name, such as "h100" or "TPU v5e", or from the user's own figures."""
    if isinstance(hardware, Hardware):
        return hardware
    if isinstance(hardware, Mapping):
        try:
            return Hardware(**{"name": "your hardware", **hardware})
        except TypeError as error:
            raise WorkbenchError(f"These are not a chip's figures: {str(error).rstrip('.')}.") from None
    name = chip_name(hardware)
    if name not in CHIPS:
        raise WorkbenchError(f"Unknown hardware {hardware!r}. {suggest(name, CHIPS)}")
    return CHIPS[name]


def default_options(platform: str, combines: bool = False, doubles_loops: bool = False) -> dict[str, Any]:
    """A TPU's compiler overlaps collectives by default, and a CPU's cannot.

    Args:
      combines: Whether a layer's weights should travel as one collective, which then spans a whole layer's work.
      doubles_loops: Whether each loop should take two passes at a time, so that what it prefetches needs no copy.
    """
    if platform != "gpu":
        return {}
    return _OVERLAP | (_ONE_COLLECTIVE_A_LAYER if combines else {}) | ({DOUBLES_LOOPS: True} if doubles_loops else {})
