"""What chooses a stream's items."""

from typing import Any

import numpy as np

from rltask.store.drawing.index import Index, Placed
from rltask.values.fields import Array


class Source:
    """A sampler's state for one stream. It defines `draw`, or else all of `place`."""

    index: Index  # It is refreshed before each draw.
    weights: Array | None = None  # Of the last draw, unless all are 1.
    positions: Array  # Of the last draw. Those that `place` was given, unless it needs more.

    def draw(self, generator: np.random.Generator, n: int) -> Array | None:
        """Returns int64[2, n]: entries, and an item of each. None if there is nothing to draw."""
        raise NotImplementedError

    def place(
        self, table: Array, generator: np.random.Generator, positions: Array
    ) -> Placed | None:
        """Draws, and writes the items' positions, int64[n, 8]. None if there is nothing to draw."""
        if (found := self.draw(generator, len(positions))) is None:
            return None
        try:
            return self.index.place(table, positions, found)
        except BaseException:
            self.undo(generator, len(positions))
            raise

    def undo(self, generator: np.random.Generator, n: int) -> None:
        """Takes back the last draw, whose batch could not be made."""
        bits: Any = generator.bit_generator
        # Advancing alone would forget half a number that another stream has left unused.
        bits.state = bits.state | {"state": bits.advance(-n).state["state"]}

    def get_state(self) -> Any:
        """Returns, at little cost, all but the generator that its next draws depend on."""
        return None

    def set_state(self, state: Any) -> None:
        """Takes what `get_state` returned, as it is or after a trip through JSON."""

    @staticmethod
    def padded(found: Array, n: int) -> Array:
        """Returns n pairs, of which those beyond the given ones are padding."""
        result = np.full((2, n), -1, np.int64)
        result[:, : found.shape[1]] = found
        return result

    def is_over(self) -> bool:
        """Says whether its next draw ends the stream, for which there is no need to wait."""
        return False

    def why_not(self) -> str:
        """Says why there is nothing to draw, if the sampler is the reason."""
        return ""
