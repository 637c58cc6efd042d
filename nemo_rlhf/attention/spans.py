from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Span:
    """Some queries, and the keys that they attend to."""

    queries: Indices
    keys: Indices
