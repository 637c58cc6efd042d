"""A saved model as a sampler."""

from collections.abc import Callable

from nemo_rlhf.engines.on_demand import OnDemand
from nemo_rlhf.protocols import Engine, Weights


class Frozen(OnDemand):
    """The weights are read at the first use, after all that could be refused has been.

    `before_use` asks the owner of memory for the device.
    """

    def __init__(self, engine: Engine, weights: Callable[[], Weights]) -> None:
        self._engine, self._weights, self._is_loaded = engine, weights, False
        self.before_use: Callable[[], None] = lambda: None

    def unload(self) -> None:
        self._engine.unload()
        self._is_loaded = False

    def close(self) -> None:
        """Give back all of its memory, until it is used again."""
        self._engine.close()
        self._is_loaded = False

    def _ready(self) -> Engine:
        self.before_use()
        if not self._is_loaded:
            self._engine.refit(self._weights())
            self._is_loaded = True
        return self._engine
