import numpy as np
import pytest

from nbconv.cpu.jit.records import Ints, Place, Record


class Job(Record):
    count: int
    table: Ints
    place: Place
    places: tuple[Place, ...]


FIELDS = {"count": 3, "table": np.arange(3), "place": Place(slot=0, offset=0), "places": ()}


def test_fields_read_back_by_name():
    assert Job(**FIELDS).count == 3


@pytest.mark.parametrize(
    "change",
    [{"size": 1}, {"count": 1.5}, {"count": FIELDS["place"]}, {"place": 7}, {"places": (7,)}]
    + [{"table": table} for table in (np.zeros(3), np.arange(3, dtype="i4"), np.arange(6)[::2])],
)
def test_an_unknown_or_mistyped_field_is_refused(change):
    with pytest.raises(TypeError, match=next(iter(change))):
        Job(**FIELDS | change)


def test_a_missing_or_positional_field_is_refused():
    with pytest.raises(TypeError, match="offset"):
        Place(slot=0)
    with pytest.raises(TypeError, match="positional"):
        Place(0, 0)
