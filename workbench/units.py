"""Quantities as people read them."""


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
