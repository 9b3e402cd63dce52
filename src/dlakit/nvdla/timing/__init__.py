"""The cycle model: how long decoded layers take on a configuration."""

from dlakit.nvdla.timing.estimates import Estimate, LayerEstimate, combine
from dlakit.nvdla.timing.programs import estimate_chains, estimate_layers, estimate_loadable
from dlakit.nvdla.timing.system import System
from dlakit.nvdla.timing.timeline import estimate_steps

__all__ = [
    "Estimate",
    "LayerEstimate",
    "System",
    "combine",
    "estimate_chains",
    "estimate_layers",
    "estimate_loadable",
    "estimate_steps",
]
