"""Giving `fields.MARKS` to steps from before format 5, which had none."""

from collections.abc import Collection

from rltask.kernel.layout import FLAGS, FLOOR, NO_DIST_INPUTS, ROW, STEPS
from rltask.store.columns.columns import Columns
from rltask.values import fields
from rltask.values.fields import Array


def fill(columns: Columns, entries: Array, held: Collection[str]) -> None:
    """Marks the rows of entries that were saved with these fields, where no mark is among them.

    A flag told of a whole trajectory without dist_inputs. Nothing told of missing extras.
    """
    for name, mark in fields.MARKS.items():
        if name in held and mark not in held:
            own = entries[(entries[:, FLAGS] & NO_DIST_INPUTS == 0) | (name == "extras")]
            for floor, row, steps in own[:, [FLOOR, ROW, STEPS]].tolist():
                for piece in columns.pieces(columns.schema.spans[mark][0], floor, row + steps):
                    piece[:] = True
