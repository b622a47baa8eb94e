"""The progress bar. It is plain text, so that a saved notebook shows where it ended."""

import sys
from typing import Any

from tqdm import tqdm

from workbench.config.sections import Config


class Progress:
    """Shows metrics rows as they come. The bar appears with the first."""

    def __init__(self, config: Config, enabled: bool = True):
        self._total = config.train.steps
        self._enabled = enabled
        self._bar: Any = None

    def show(self, row: dict[str, Any]) -> None:
        if not self._enabled:
            return
        if self._bar is None:
            self._bar = tqdm(
                total=self._total, initial=row["step"] - 1, unit="step", file=sys.stdout, mininterval=1, position=0
            )
        self._bar.set_postfix_str(f"loss {row['loss']:.3f}, devices {row['devices']}", refresh=False)
        self._bar.update(row["step"] - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
