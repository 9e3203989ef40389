"""A fused function's arguments, results, snapshots and refusals."""

import dataclasses
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nbconv
from nbconv import ndimage
from tests.graph.compositions import assert_same, composition, inputs
from tests.helpers import normal

SPATIAL = {"layout": "spatial"}


@nbconv.fuse
def decorated(x, factor=2):
    """Scale."""
    return x * factor


def test_it_is_traced_once_for_each_shape_type_and_static_value():
    calls = []

    @nbconv.fuse
    def function(x, factor=1, *, extra=None):
        calls.append(factor)
        return x * factor + (0 if extra is None else extra["term"])

    x = np.arange(6)
    for _ in range(2):
        for arguments in [(x,), (x[::-1],), (x[:3],), (x / 2,), (x, 2), (x, 2.0), (x, True), (x, np.float32(2))]:
            assert_same(function(*arguments), arguments[0] * (arguments[1:] or [1])[0])
        assert_same(function(x, extra={"term": x}), 2 * x)
    assert len(calls) == 8


def test_results_keep_their_structure(rng):
    x, w = normal(rng, (1, 2, 5)), normal(rng, (2, 2, 1))
    grads, total, fixed = nbconv.fuse(lambda x: (nbconv.conv_backward(x, x, w), x.sum(), w))(x)
    assert_same(grads, nbconv.conv_backward(x, x, w))
    assert type(total) is np.float64
    assert np.array_equal(fixed, w)
    assert fixed.flags.writeable


def test_closed_over_arrays_are_snapshots_for_every_shape(rng):
    w, x = normal(rng, (2, 3)), normal(rng, 9)
    fused = nbconv.fuse(lambda x: nbconv.conv(x, w[0], **SPATIAL) * w[1, :1])
    want = nbconv.conv(x, w[0], **SPATIAL) * w[1, 0]
    assert_same(fused(x), want)
    w[...] = 0
    assert_same(fused(x), want)
    assert_same(fused(x[:6]), want[:4])
    assert_same(fused(x[:5]), want[:3])


def test_a_buffer_that_the_function_fills_is_read_at_each_use():
    buffer = np.zeros(1)

    def function(x):
        buffer[0] = len(x)
        first = x + buffer
        buffer[0] = -len(x)
        return first * buffer

    fused = nbconv.fuse(function)
    for x in (np.arange(3.0), np.arange(5.0)):
        assert_same(fused(x), function(x))


def test_nesting_methods_and_pickles():
    @dataclasses.dataclass(frozen=True)
    class Model:
        shift: float

        @nbconv.fuse
        def forward(self, x):
            return decorated(x, 3) + self.shift

    x = np.arange(4.0)
    assert_same(Model(1).forward(x), 3 * x + 1)
    assert_same(Model(2).forward(x), 3 * x + 2)
    assert len(nbconv.explain(Model(2).forward, x).splitlines()) == 1
    assert (decorated.__name__, decorated.__doc__) == ("decorated", "Scale.")
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    assert_same(pickle.loads(pickle.dumps(nbconv.fuse(np.tanh)))(x), np.tanh(x))


def test_arithmetic_in_place_on_its_own_values():
    def function(x):
        y = alias = x * 2
        y += x[::-1]
        np.maximum(y, 5, out=y)
        return alias

    assert_same(nbconv.fuse(function)(np.arange(4.0)), function(np.arange(4.0)))


def _adds_to_a_viewed_array(x):
    y = x * 2
    view = y[1:]
    y += 1
    return view


def _assigns(x):
    x[0] = 1


REFUSED = {
    "sin": np.sin,
    "cumsum": lambda x: x.cumsum(),
    "numpy.sort": np.sort,
    "fft": np.fft.fft,
    "add.reduce": np.add.reduce,
    "branch": lambda x: x if x.sum() > 0 else -x,
    "asarray": np.asarray,
    "float": lambda x: x * float(x[0]),
    "indexing": lambda x: x[x > 0],
    "item assignment": _assigns,
    "in place": _adds_to_a_viewed_array,
    "add in place": lambda x: np.add(x, 1, out=x),
    "with where": lambda x: np.add(x, 1, where=x > 0),
    "initial": lambda x: x.sum(initial=1),
    "mode 'mean'": lambda x: np.pad(x, 1, "mean"),
    "exp of complex": lambda x: np.exp(1j * x),
    "bitwise_and of int": lambda x: x.astype(int) & 1,
    "out and": lambda x: nbconv.avg_pool(x, 1, out=np.empty(4), **SPATIAL),
    "output": lambda x: ndimage.sobel(x, output=np.empty(4)),
    "no values": lambda x: ndimage.convolve(x, x),
    "must return an array": lambda x: len(x),
    "masked": lambda x: x + np.ma.masked_less(np.arange(4), 1),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_traced_is_named(name):
    with pytest.raises(TypeError, match=name):
        nbconv.fuse(REFUSED[name])(np.arange(4.0))


def test_bad_calls():
    kept = []
    nbconv.fuse(lambda x: kept.append(x) or x)(np.zeros(2))
    with pytest.raises(TypeError, match="kept from another call"):
        nbconv.fuse(lambda x: x + kept[0])(np.zeros(2))
    with pytest.raises(TypeError, match="kept from another call"):
        kept[0] + 1
    with pytest.raises(TypeError, match="hashable"):
        decorated(np.zeros(2), set())
    with pytest.raises(TypeError, match="at least one array"):
        decorated([1.0, 2.0])
    with pytest.raises(TypeError, match="masked"):
        decorated(np.ma.zeros(2))
    with pytest.raises(TypeError, match="must hold bools"):
        decorated(np.array(["a"]))
    with pytest.raises(ValueError, match="channels"):
        nbconv.fuse(lambda x: nbconv.conv(x, np.ones((1, 2, 1))))(np.zeros((1, 3, 4)))


def test_tensors():
    torch = pytest.importorskip("torch")
    x, w = torch.arange(4.0), torch.ones(2, requires_grad=True)
    assert torch.equal(decorated(x), 2 * x)
    with pytest.raises(TypeError, match="requires grad"):
        decorated(w)
    with pytest.raises(TypeError, match="requires grad"):
        nbconv.fuse(lambda x: nbconv.conv(x, w, **SPATIAL))(x)


def test_threads_share_a_fused_function():
    function, arrays = composition(7), inputs(7, (2, 8, 30, 34))
    fused, parts = nbconv.fuse(function), [arrays[..., : 34 - number % 3] for number in range(12)]
    with ThreadPoolExecutor(4) as pool:
        for part, got in zip(parts, pool.map(lambda part: fused(*part), parts), strict=True):
            assert_same(got, function(*part))
