"""Giving `fields.MARKS` to steps from before format 5, which had none."""

from collections.abc import Collection

from rltask import fields
from rltask.fields import Array
from rltask.store.layout import FLAGS, FLOOR, NO_DIST_INPUTS, ROW, STEPS
from rltask.store.tape import Tape


def fill(tape: Tape, entries: Array, held: Collection[str]) -> None:
    """Marks the rows of entries that were saved with these fields, where no mark is among them.

    A flag told of a whole trajectory without dist_inputs. Nothing told of missing extras.
    """
    for name, mark in fields.MARKS.items():
        if name in held and mark not in held:
            own = entries[(entries[:, FLAGS] & NO_DIST_INPUTS == 0) | (name == "extras")]
            for floor, row, steps in own[:, [FLOOR, ROW, STEPS]].tolist():
                for piece in tape.pieces(tape.schema.spans[mark][0], floor, row + steps):
                    piece[:] = True
