"""Tensors that require grad."""

import pytest
import torch

import nbconv
from tests.helpers import normal
from tests.operators import OPERATORS, each_array, leaves


def watched(array):
    return torch.from_numpy(array).requires_grad_()


@pytest.mark.parametrize(
    ("operator", "dtype"),
    [(operator, dtype) for operator in OPERATORS for dtype in ("f8", "c16")[: 1 + operator.is_linear]],
    ids=str,
)
def test_gradcheck(rng, operator, dtype):
    arrays = each_array(watched, operator.arrays(rng, dtype, (2, 3, 5, 6)))

    def function(*tensors):
        given = iter(tensors)
        return operator.forward(each_array(lambda _: next(given), arrays))

    torch.manual_seed(0)
    assert torch.autograd.gradcheck(function, leaves(arrays), fast_mode=True)


def test_indices_come_back_beside_an_attached_result():
    x = torch.tensor([1.0, 3, 2, 0], requires_grad=True)
    y, indices = nbconv.max_pool(x, 2, return_indices=True, layout="spatial")
    nbconv.max_unpool(y * 2, indices, 4, layout="spatial").sum().backward()
    assert (indices.tolist(), x.grad.tolist()) == ([1, 2], [0, 2, 2, 0])


def test_numpy_data_with_watched_weights(rng):
    x, w = normal(rng, (2, 3, 9)), watched(normal(rng, (4, 3, 2), "f4"))
    (got,) = torch.autograd.grad(nbconv.conv(x, w).square().sum(), w)
    (want,) = torch.autograd.grad(torch.conv1d(torch.from_numpy(x), w.double()).square().sum(), w)
    torch.testing.assert_close(got, want)


def test_an_optimiser_trains_octave_layers(rng):
    x = torch.from_numpy(normal(rng, (4, 4, 13, 16), "f4"))
    true, w = torch.from_numpy(normal(rng, (6, 4, 3, 3), "f4")), torch.zeros(6, 4, 3, 3, requires_grad=True)

    def layer(kernel):
        return nbconv.octave_conv(x, None, nbconv.OctaveWeights.split(kernel, alpha_in=0))

    targets, optimiser = layer(true), torch.optim.SGD([w], lr=1.0, momentum=0.7)
    for _ in range(150):
        optimiser.zero_grad()
        sum(map(torch.nn.functional.mse_loss, layer(w), targets)).backward()
        optimiser.step()
    torch.testing.assert_close(w.detach(), true, atol=1e-3, rtol=0)


def test_a_last_octave_layer(rng):
    x_h, w = watched(normal(rng, (1, 2, 5))), watched(normal(rng, (3, 2, 3)))
    assert torch.autograd.gradcheck(lambda x, w: nbconv.octave_conv(x, None, nbconv.OctaveWeights(w))[0], (x_h, w))


def test_what_cannot_be_differentiated_is_refused():
    x, w = torch.ones(1, 1, 3, requires_grad=True), torch.ones(1, 1, 1)
    for call in (lambda: nbconv.Conv(w)(x), lambda: nbconv.Conv(x), lambda: nbconv.conv_backward(x, x, w)):
        with pytest.raises(TypeError, match=r"requires grad.*\.detach\(\)"):
            call()
    with pytest.raises(TypeError, match="out cannot be used"):
        nbconv.conv(x, w, out=torch.empty(1, 1, 3))
    (dx,) = torch.autograd.grad(nbconv.conv(x, w).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        dx.sum().backward()
    with torch.no_grad():
        assert not nbconv.Conv(w)(x).requires_grad
