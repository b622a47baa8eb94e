"""Estimates a user's model, which has no formula, from its program as XLA compiles it.

A model's gradient is compiled for one row and then for two, which gives what a row costs and what does not depend on
the rows. That holds for any mesh and any chip.
"""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from workbench.lm.config import LanguageConfig
from workbench.lm.estimate.device_share import DeviceShare
from workbench.lm.estimate.footprint import Footprint
from workbench.lm.language_model import LanguageModel
from workbench.programs.audit import audit

_NEVER_SPLIT = 0.1  # of the activations: the residual stream's share in the built-in decoder


@dataclasses.dataclass(frozen=True)
class RowCost:
    """What a model's forward and backward passes take on one device.

    Attributes:
      flops, bytes: The arithmetic and the temporary memory of each row.
      fixed_bytes: The temporary memory that any number of rows needs, such as a chunk of logits.
    """

    flops: float
    bytes: float
    fixed_bytes: float
    unread: tuple[str, ...]


def measure_rows(config: LanguageConfig, remat: bool) -> RowCost:
    mesh = Mesh(np.array(jax.local_devices(backend="cpu")[:1]), ("data",))
    plain = {"optimizer": {"name": "adamw", "factory": None, "options": {}}, "train.microbatches": 1}
    models = [
        LanguageModel(config.override(plain | {"train.batch_size": rows, "model.remat": remat}), mesh)
        for rows in (1, 2)
    ]

    def audited(model: LanguageModel) -> Any:
        return audit(lambda state, rows: model.gradients(state, rows)[:2], model.state, model.rows.packed)

    one, two = map(audited, models)
    per_row = max(two.temporary_bytes - one.temporary_bytes, 0)
    return RowCost(two.flops / 2, per_row, max(one.temporary_bytes - per_row, 0), one.unread)


class CompiledFootprint(Footprint):
    """Takes its activations and its arithmetic from `cost`. Weights, state and their traffic stay by formula."""

    def __init__(self, share: DeviceShare, microbatches: int, remat: bool, cost: RowCost):
        super().__init__(share, microbatches, remat)
        self.cost = cost

    @property
    def _own_rows(self) -> float:
        """Only a model with features is given rows that the `context` axis has split."""
        return self.rows / (self.share.ways(self.share.time_axes) if self.share.shapes.has_features else 1)

    @property
    def _own_part(self) -> float:
        """An axis that splits weights without gathering them, such as `tensor`, splits their products too."""
        whole = sum(np.prod(leaf.shape, dtype=float) for leaf in self.share.params.values())
        return self.share.weights("") / whole

    def _activation_bytes(self) -> float:
        part = _NEVER_SPLIT + (1 - _NEVER_SPLIT) * self._own_part
        return part * (self.cost.fixed_bytes + self._own_rows * self.cost.bytes)

    @property
    def flops(self) -> float:
        return self.microbatches * self._own_rows * self.cost.flops * self._own_part

    @property
    def streamed_bytes(self) -> float:
        """Activations are written once and read once. Weights are gathered, read twice, and their gradients added."""
        p = self.share
        microbatch = 2 * self._own_rows * self.cost.bytes + 3 * p.itemsize * p.weights("") + 3 * p.param_bytes
        return self.microbatches * microbatch + 2 * p.state_bytes
