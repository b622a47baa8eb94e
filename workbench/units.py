"""Quantities as people read them."""

import math
import re
from collections.abc import Sequence
from typing import Any

from workbench.errors import WorkbenchError


def format_bytes(count: float) -> str:
    """Returns `1,792 B`, `14.0 KiB`, `2.5 GiB` and so on."""
    if count < 10_000:
        return f"{count:,.0f} B"
    for unit in ("KiB", "MiB", "GiB", "TiB"):
        count /= 1024
        if count < 1024 or unit == "TiB":
            break
    return f"{count:,.1f} {unit}"


def format_dtype(dtype: object) -> str:
    """Returns JAX's short name for a dtype, such as `f32` or `bf16`."""
    return str(dtype).replace("float", "f").replace("uint", "u").replace("int", "i").replace("complex", "c")


def format_seconds(seconds: float) -> str:
    """Returns `4.21 s`, `310 ms` or `12.5 µs`."""
    if math.isnan(seconds):
        return "an unknown time"
    unit, scale = ("s", 1) if seconds >= 1 or not seconds else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    value = seconds * scale
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


def format_flops(count: float) -> str:
    """Returns `640 FLOP`, `524 kFLOP` or `1.5 PFLOP`."""
    for unit in ("FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP", "PFLOP"):
        if count < 999.5 or unit == "PFLOP":
            break
        count /= 1000
    return f"{count:,.0f} {unit}" if count >= 100 else f"{count:.3g} {unit}"


def format_count(count: int, noun: str) -> str:
    """Returns `1 collective` or `1,200 collectives`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def notation(dtype: object, shape: Sequence[int], dimensions: Sequence[Sequence[str]] = ()) -> str:
    """Returns JAX's notation for a sharded array, such as `f32[16@x, 8@(y,z), 4]`. By default it is whole."""
    dimensions = dimensions or [()] * len(shape)
    marks = ["" if not axes else f"@{axes[0]}" if len(axes) == 1 else f"@({','.join(axes)})" for axes in dimensions]
    return f"{format_dtype(dtype)}[{', '.join(f'{size}{mark}' for size, mark in zip(shape, marks))}]"


def format_spec(dimensions: Sequence[Sequence[str]]) -> str:
    """Returns a spec as one types it, such as `P('x', ('y', 'z'), None)`."""
    entries = (tuple(axes) if len(axes) > 1 else next(iter(axes), None) for axes in dimensions)
    return f"P({', '.join(map(repr, entries))})"


def shorten(text: str, limit: int) -> str:
    """Leaves out the middle, since both ends of a name tell it from others."""
    start = (limit - 1) // 3
    return text if len(text) <= limit else f"{text[:start]}…{text[start + 1 - limit :]}"


def parse_counts(given: Any) -> list[int]:
    """Returns the numbers in a list, or in text such as "8192,65536", "131,072" or "128k, 1M", where k is 1,024.

    A comma separates thousands if one to three digits stand before it and exactly three after it.
    """
    if isinstance(given, list | tuple):
        if any(item == 0 for item in given):
            raise WorkbenchError(f"{given!r} has a 0, as Python reads 100,000 as two numbers. Write it as 100_000.")
        return [count for item in given for count in parse_counts(item)]
    text = re.sub(r"\b\d{1,3}(,\d{3})+(?!\w)", lambda found: found[0].replace(",", ""), str(given))
    matches = [re.fullmatch(r"(\d[\d_]*)([km]?)", word.lower()) for word in re.split(r"[\s,;]+", text.strip("[]() "))]
    if not all(matches):
        raise WorkbenchError(f"{given!r} is not a list of whole numbers. Write them as 8192, 131072 or as 8k, 128k.")
    return [int(found[1].replace("_", "")) * {"": 1, "k": 2**10, "m": 2**20}[found[2]] for found in matches if found]
