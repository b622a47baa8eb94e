"""Meshes on clusters. The devices are stand-ins with the attributes that JAX's own have."""

import dataclasses
import itertools

import numpy as np
import pytest

import workbench as wb


@dataclasses.dataclass(frozen=True)
class Device:
    id: int
    platform: str
    device_kind: str
    slice_index: int = 0
    process_index: int = 0
    coords: tuple = (0, 0, 0)
    core_on_chip: int = 0
    client = None


def gpu_nodes(*counts):
    """Ids alternate between the nodes, so an order by id alone would be wrong."""
    devices = [
        Device(index * len(counts) + node, "gpu", "NVIDIA H100 80GB HBM3", node, node)
        for node, count in enumerate(counts)
        for index in range(count)
    ]
    return sorted(devices, key=lambda device: device.id)


def tpu_slices(kind, torus, slices=1):
    places = itertools.product(range(slices), *map(range, reversed(torus)))
    return [Device(i, "tpu", kind, place[0], i // 4, place[:0:-1]) for i, place in enumerate(places)]


def attribute(mesh, name):
    return np.vectorize(lambda device: getattr(device, name))(mesh.devices)


@pytest.mark.parametrize(
    "sizes, devices",
    [
        ("fsdp=-1", gpu_nodes(8, 8)),
        ("fsdp=-1,tensor=8", gpu_nodes(8, 8)),
        ("data=3,fsdp=2,tensor=4", gpu_nodes(8, 8, 8)),
        ("data=2,fsdp=-1,tensor=2", gpu_nodes(*[4] * 6)),
        ("fsdp=-1,tensor=4", gpu_nodes(8, 4)),
        ("data=2,fsdp=8,tensor=2", tpu_slices("TPU v6 lite", (4, 4, 1), slices=2)),
        ("fsdp=-1,tensor=4", tpu_slices("TPU v5", (2, 2, 4), slices=3)),
    ],
)
def test_the_last_axes_stay_inside_a_node_or_slice(sizes, devices):
    mesh = wb.make_mesh(sizes, devices)
    slices = attribute(mesh, "slice_index")
    assert sorted(attribute(mesh, "id").flat) == sorted(device.id for device in devices)
    assert list(slices.flat) == sorted(slices.flat)
    assert slices.ndim == 1 or (slices == slices[..., :1]).all()


@pytest.mark.parametrize(
    "sizes, devices",
    [
        ("fsdp=8,tensor=2", tpu_slices("TPU v6 lite", (4, 4, 1))),
        ("fsdp=8,tensor=8", tpu_slices("TPU v5", (4, 4, 4))),
        ("fsdp=3", tpu_slices("TPU v5", (2, 2, 1))[:3]),
        ("fsdp=3,tensor=2", tpu_slices("TPU v6 lite", (2, 4, 1))[:6]),
        ("fsdp=4,tensor=6", gpu_nodes(8, 8, 8)),
    ],
)
def test_shapes_that_do_not_match_the_hardware_still_make_a_mesh(sizes, devices):
    assert sorted(attribute(wb.make_mesh(sizes, devices), "id").flat) == [device.id for device in devices]


def test_the_last_axis_of_a_split_torus_joins_neighbours():
    mesh = wb.make_mesh("fsdp=8,tensor=2", tpu_slices("TPU v6 lite", (4, 4, 1)))
    assert all(np.abs(np.subtract(a.coords, b.coords)).sum() == 1 for a, b in mesh.devices)
