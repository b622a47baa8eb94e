"""The compiled programs inside a trace file, which `jax.profiler.ProfileData` does not show."""

import functools
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from workbench.compat import private_jax
from workbench.errors import WorkbenchError
from workbench.programs.reading.program_text import device_memory

# The few fields of TSL's xplane.proto and XLA's hlo.proto that are read: each one's number and type. A star repeats it.
_SCHEMA = {
    "Space": {"planes": (1, "*Plane")},
    "Plane": {"name": (2, "string"), "event_metadata": (4, "*Entry")},
    "Entry": {"value": (2, "Metadata")},
    "Metadata": {"name": (2, "string"), "stats": (5, "*Stat")},
    "Stat": {"bytes_value": (6, "bytes")},
    "Hlo": {"module": (1, "bytes"), "assignment": (3, "Assignment")},
    "Assignment": {"allocations": (3, "*Allocation")},
    "Allocation": {
        "size": (2, "int64"),
        "is_thread_local": (3, "bool"),
        "is_parameter": (5, "bool"),
        "maybe_live_out": (7, "bool"),
        "color": (8, "int64"),
        "is_constant": (12, "bool"),
    },
    "Module": {"computations": (3, "*Computation")},
    "Computation": {"instructions": (2, "*Instruction")},
    "Instruction": {"id": (35, "int64")},
}
_MOST_SLOTS = 2 * 10**8  # jaxlib makes a slot for every number up to each computation's highest


@functools.cache
def _message_class(name: str) -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="trace.proto", package="trace", syntax="proto3")
    kinds = descriptor_pb2.FieldDescriptorProto
    for title, fields in _SCHEMA.items():
        described = file.message_type.add(name=title)
        for field, (number, kind) in fields.items():
            label = kinds.LABEL_REPEATED if kind.startswith("*") else kinds.LABEL_OPTIONAL
            added = described.field.add(name=field, number=number, label=label)
            if (kind := kind.removeprefix("*")) in _SCHEMA:
                added.type, added.type_name = kinds.TYPE_MESSAGE, f".trace.{kind}"
            else:
                added.type = getattr(kinds, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(f"trace.{name}"))


def programs_in(trace: bytes, path: object) -> dict[str, bytes]:
    """Returns each serialized program of a trace, by its name and id, as in `jit_step(17)`."""
    try:
        planes = _message_class("Space").FromString(trace).planes
    except message.DecodeError:
        planes = []
    if not planes:
        raise WorkbenchError(f"{path} is cut short, or is not a trace from jax.profiler. Give its .xplane.pb file.")
    entries = (entry.value for plane in planes if plane.name == "/host:metadata" for entry in plane.event_metadata)
    return {
        entry.name: stat.bytes_value
        for entry in entries
        for stat in entry.stats
        if stat.bytes_value and "::" not in entry.name
    }


def read_program(serialized: bytes, platform: str) -> tuple[str, tuple[int, int] | None]:
    """Returns a program's text, and its plan of memory as `Context.memory`."""
    try:
        program = _message_class("Hlo").FromString(serialized)
        computations = _message_class("Module").FromString(program.module).computations
        slots = sum(max((op.id % 2**32 for op in each.instructions), default=0) for each in computations)
        if slots > _MOST_SLOTS:
            raise WorkbenchError("The trace's program is from an old XLA, and too large for this JAX to read safely.")
        text = private_jax.text_of_module(program.module)
    except (message.DecodeError, RuntimeError) as error:
        raise WorkbenchError(f"This JAX cannot read the program in the trace: {error!s:.200}") from None
    allocations = [
        (each.size, each.color, not (each.is_parameter or each.maybe_live_out))
        for each in program.assignment.allocations
        if not each.is_constant and not each.is_thread_local
    ]
    return text, device_memory(allocations, platform)
