"""The polynomial of each Newton–Schulz step."""

from typing import Any

import numpy as np

from workbench.errors import WorkbenchError, suggest

Quintic = tuple[Any, Any, Any]  # (a, b, c): a step maps each singular value s to a·s + b·s³ + c·s⁵

STANDARD = (3.4445, -4.7750, 2.0315)  # Jordan et al., 2024
_DION = (  # Ahn et al., arXiv:2504.05295
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
)
_POLAR_EXPRESS = (  # Amsel et al., arXiv:2505.16932, before their safety factor
    (8.287212, -23.595887, 17.300387),
    (4.107059, -2.947850, 0.544843),
    (3.948691, -2.908902, 0.551819),
    (3.318420, -2.488488, 0.510049),
    (2.300652, -1.668904, 0.418807),
    (1.891301, -1.267996, 0.376804),
    (1.875001, -1.250002, 0.375000),
)


def coefficients(ns_coeffs: Any, steps: int) -> tuple[Quintic, ...]:
    """Returns one quintic per step, from a preset's name, one quintic, or a table of them."""
    if isinstance(ns_coeffs, str):
        if ns_coeffs == "polar_express":
            safe = [(a / 1.01, b / 1.01**3, c / 1.01**5) for a, b, c in _POLAR_EXPRESS]
            return tuple(safe + [(1.875, -1.25, 0.375)] * steps)[:steps]
        presets = {"standard": STANDARD, "dion": _DION}
        if ns_coeffs not in presets:
            raise WorkbenchError(f"Unknown ns_coeffs {ns_coeffs!r}. {suggest(ns_coeffs, [*presets, 'polar_express'])}")
        ns_coeffs = presets[ns_coeffs]
    try:
        table = np.asarray(ns_coeffs, float)
    except (TypeError, ValueError):
        raise WorkbenchError(f"ns_coeffs must be a name, three numbers, or rows of three, not {ns_coeffs!r}.") from None
    if table.ndim not in (1, 2) or table.shape[-1] != 3:
        raise WorkbenchError(f"ns_coeffs must have shape (3,) or (n, 3), not {table.shape}.")
    if not np.isfinite(table).all():
        raise WorkbenchError(f"ns_coeffs must be finite numbers, not {ns_coeffs!r}.")
    if table.ndim == 2 and len(table) > steps:
        raise WorkbenchError(f"ns_coeffs has {len(table)} rows but ns_steps is {steps}. Raise ns_steps, or drop rows.")
    return tuple(map(tuple, table.tolist() if table.ndim == 2 else [table.tolist()] * steps))
