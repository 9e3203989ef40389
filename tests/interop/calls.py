"""Each operator as a function of a flat list of arrays, as the frameworks' checkers want it."""

from tests.operators import OPERATORS, each_array, leaves

SMALL = (2, 2, 4, 5)
# A framework does not see which algorithm runs.
DISTINCT = [operator for operator in OPERATORS if operator.options.get("algorithm", "direct") == "direct"]
REAL_AND_COMPLEX = [(operator, dtype) for operator in DISTINCT for dtype in ("f8", "c16")[: 1 + operator.is_linear]]


def flattened(operator, rng, dtype, convert, shape=SMALL):
    """A function from arrays to a tuple of arrays, and arguments for it."""
    arrays = operator.arrays(rng, dtype, shape)

    def function(*flat):
        given = iter(flat)
        return tuple(leaves(operator.forward(each_array(lambda _: next(given), arrays))))

    return function, tuple(map(convert, leaves(arrays)))
