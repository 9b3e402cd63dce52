"""Runs decoded layers again, with no register traffic."""

from collections.abc import Iterable

from dlakit.backend.memory import Memory
from dlakit.nvdla.hardware.configs import Config
from dlakit.nvdla.simulator.binding import Binder, join
from dlakit.nvdla.simulator.layers import Layer


class Replay:
    """The layers of one inference, bound to mapped memory. `steps` holds a call for each, to run them one by one."""

    def __init__(self, config: Config, layers: Iterable[Layer], memory: Memory) -> None:
        self.config = config
        self.layers = tuple(layers)
        binder = Binder(config, memory)
        self.steps = [binder.bind(layer) for layer in self.layers]
        self._all = join(self.steps)

    def run(self, threads: int = 1) -> None:
        self._all(threads)

    def clone(self, memory: Memory) -> "Replay":
        """The same layers on a clone of the memory, for another thread. Packed weights are shared."""
        return Replay(self.config, self.layers, memory)
