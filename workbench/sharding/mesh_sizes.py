"""Mesh sizes as plain data. Nothing here needs JAX."""

import math
import operator
from collections.abc import Mapping, Sequence

from workbench.errors import WorkbenchError

Sizes = Mapping[str, int] | str


def _as_size(size: int) -> int:
    if isinstance(size, bool):
        raise TypeError("A size must be a number, not true or false.")
    return operator.index(size)


def parse_sizes(sizes: Sizes) -> dict[str, int]:
    """Returns `{"data": 2, "fsdp": -1}` from that mapping or from the text `"data=2,fsdp=-1"`."""
    example = 'Write a mesh as "data=2,fsdp=-1": named axes with positive sizes, and at most one -1.'
    try:
        if isinstance(sizes, str):
            pairs = [(name.strip(), int(size)) for name, size in (part.split("=") for part in sizes.split(","))]
        else:
            pairs = [(name, _as_size(size)) for name, size in sizes.items()]
    except (ValueError, TypeError, AttributeError):
        raise WorkbenchError(f"{sizes!r} is not a mesh. {example}") from None
    parsed = dict(pairs)
    if len(parsed) < len(pairs):
        raise WorkbenchError(f"The mesh {sizes!r} names an axis twice. {example}")
    named = parsed and all(isinstance(name, str) and name for name in parsed)
    if not named or [size for size in parsed.values() if size < 1] not in ([], [-1]):
        raise WorkbenchError(f"{sizes!r} is not a mesh. {example}")
    return parsed


def format_sizes(sizes: Mapping[str, int]) -> str:
    """The inverse of `parse_sizes`."""
    return ",".join(f"{name}={size}" for name, size in sizes.items())


def device_count(sizes: Sizes) -> int | None:
    """Returns how many devices the mesh takes, or None if it has a -1."""
    count = math.prod(parse_sizes(sizes).values())
    return count if count > 0 else None


def fill_sizes(sizes: Sizes, devices: int | None = None) -> dict[str, int]:
    """Replaces the -1 so that the mesh takes exactly `devices` devices."""
    parsed = parse_sizes(sizes)
    text = format_sizes(parsed)
    fixed = abs(math.prod(parsed.values()))
    if -1 not in parsed.values():
        if devices not in (None, fixed):
            raise WorkbenchError(
                f"The mesh {text} takes {fixed} devices, not {devices}. Make one size -1 to fill them."
            )
        return parsed
    if devices is None:
        raise WorkbenchError(f"The mesh {text} has a -1 and no device count to fill it from. Give every size.")
    if devices < 1 or devices % fixed:
        raise WorkbenchError(
            f"The mesh {text} does not fit {devices} devices. Use a positive multiple of {fixed}, or another mesh."
        )
    return {name: devices // fixed if size == -1 else size for name, size in parsed.items()}


def refit_sizes(sizes: Sizes, devices: int) -> dict[str, int]:
    """Returns the mesh nearest to `sizes` on `devices` devices. Its -1 axis, or else its first, takes up the change."""
    parsed = parse_sizes(sizes)
    free = next((name for name, size in parsed.items() if size == -1), next(iter(parsed)))
    for name in reversed(parsed):
        if name != free:
            parsed[name] = math.gcd(parsed[name], devices)
            devices //= parsed[name]
    return parsed | {free: devices}


def all_sizes(axes: Sequence[str], devices: int) -> list[dict[str, int]]:
    """Returns every way to spread `devices` devices over `axes`."""
    if len(axes) == 1:
        return [{axes[0]: devices}]
    divisors = [size for size in range(1, devices + 1) if devices % size == 0]
    return [{axes[0]: size} | rest for size in divisors for rest in all_sizes(axes[1:], devices // size)]


def without_unit_axes(sizes: Mapping[str, int]) -> dict[str, int]:
    """Drops the axes of size 1, keeping one if that leaves none."""
    return {name: size for name, size in sizes.items() if size > 1} or {next(iter(sizes)): 1}
