"""Derives the chips' sustained rates from XLA's measurements of single products and collectives.

    python benchmarks/rates.py PRODUCTS.csv COLLECTIVES.csv

The tables are OpenXLA's (Apache 2.0), as of jax 0.12.1. Products have the columns chip, b, m, n, k, dtype and
flops_per_s. Collectives have chip, kind, group_size, bytes and us. Each time is taken for a fixed latency plus the time
at a share of the peak, and both are fitted to the relative error.
"""

import sys

import numpy as np
import pandas as pd

from workbench.devices.hardware import CHIPS, received_fraction

TABLES = {"h100": "sm_90", "b200": "sm_100_B200", "mi300x": "gfx942", "mi355x": "gfx950"}
RINGS = ("all-gather", "reduce-scatter", "all-reduce")


def fit(at_peak, measured, known=0):
    """Returns the latency, the share of the peak and the median error, given `known` seconds of other latencies."""
    terms = np.stack([np.ones(len(measured)), at_peak], 1) / measured.to_numpy()[:, None]
    wanted = 1 - known / measured
    latency, slowdown = np.linalg.lstsq(terms, wanted)[0]
    if latency < 0:
        latency, (slowdown,) = 0, np.linalg.lstsq(terms[:, 1:], wanted)[0]
    error = np.median(abs((known + latency + slowdown * at_peak) / measured - 1))
    return f"latency {latency * 1e6:.1f} µs, share {1 / slowdown:.2f}, median error {error:.0%}"


def main(products, collectives):
    for name, table in TABLES.items():
        chip = CHIPS[name]
        own = products[(products.chip == table) & (products.dtype == "bf16xbf16->bf16")]
        flops = 2 * own.b * own.m * own.n * own.k
        print(name, "products:", fit(flops / chip.flops, flops / own.flops_per_s))
        own = collectives[(collectives.chip == table) & (collectives.group_size == 8)]
        for label, kinds in (("rings", RINGS), ("all-to-all", ("all-to-all",))):
            rows = own[own.kind.isin(kinds)]
            received = rows.bytes * [received_fraction(kind, 8) for kind in rows.kind]
            hops = rows.kind.map({"all-reduce": 14, "all-to-all": 1}).fillna(7)
            print(name, f"{label}:", fit(received / chip.link_bandwidth, rows.us / 1e6, hops * chip.latency))


if __name__ == "__main__":
    main(*map(pd.read_csv, sys.argv[1:]))
