"""Where Muon's modules once were. Optimizer states that were pickled then name their classes here."""

import sys

from workbench.optim.muon import transform

sys.modules.update({f"{__name__}.optimizer": transform, f"{__name__}.transform": transform})
