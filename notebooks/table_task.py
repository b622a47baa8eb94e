"""A task with all that the language model has: a section of the config, an account of its data, sampling and export.

It fits a linear model to CSV files of numbers, whose last column is the target.

    config = wb.load_config({"train.task": "table_task.py:LinearFit", "table.paths": ["measurements.csv"]})
"""

import hashlib
import json
from pathlib import Path
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np

import workbench as wb


class Table(wb.Section):
    paths: Annotated[tuple[str, ...], wb.Key.INPUT] = ()
    held_out_rows: int = 16


class Config(wb.Config):
    table: Table = Table()


def read(path, held_out_rows):
    """Returns a file's rows by their use. Those with a missing value are left out."""
    rows = np.genfromtxt(path, delimiter=",", skip_header=1, ndmin=2, dtype=np.float32)
    is_whole = np.isfinite(rows).all(axis=1)
    whole = rows[is_whole]
    return {"trained": whole[held_out_rows:], "held out": whole[:held_out_rows], "left out": rows[~is_whole]}


def loss(weights, rows):
    return jnp.mean((rows[:, :-1] @ weights - rows[:, -1]) ** 2)


class LinearFit(wb.Task):
    Config = Config

    def __init__(self, config, mesh):
        tables = [read(path, config.table.held_out_rows) for path in config.table.paths]
        training, held_out = (np.concatenate([table[use] for table in tables]) for use in ("trained", "held out"))

        def step(weights, rows, key):
            value, gradient = jax.value_and_grad(loss)(weights, rows)
            return weights - config.optimizer.learning_rate * gradient, {"loss": value}

        super().__init__(
            init=lambda key: jnp.zeros(training.shape[1] - 1),
            step=step,
            batch=lambda step: np.random.default_rng([config.seed, step]).choice(training, config.train.batch_size),
            evaluate=lambda weights: {"val_loss": loss(weights, held_out)},
            sample=lambda weights, features, *_: float(jnp.asarray(features) @ weights),
            export=lambda weights, folder: (folder / "weights.json").write_text(json.dumps(weights.tolist())),
        )

    @classmethod
    def prepare(cls, config, folder, fork):
        account = []
        digest = hashlib.sha256()
        for path in config.table.paths:
            content = Path(path).read_bytes()
            digest.update(content)
            counts = {use: len(rows) for use, rows in read(path, config.table.held_out_rows).items()}
            ends = np.cumsum([0, *counts.values()]) * len(content) // sum(counts.values())
            for (use, records), size in zip(counts.items(), np.diff(ends).tolist()):
                reason = "A value is missing." if use == "left out" else ""
                account.append({"file": path, "use": use, "reason": reason, "records": records, "bytes": size})
        return wb.Inputs(fingerprint=digest.hexdigest(), account=account)
