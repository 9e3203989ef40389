"""Derivatives of tensors: backward to any order, and forward mode."""

import weakref

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad, functional

import nbconv
from nbconv.interop.transforms import derivatives
from nbconv.interop.transforms.call import FORWARD, Call
from tests.helpers import normal
from tests.interop.calls import DISTINCT, REAL_AND_COMPLEX, SMALL, flattened
from tests.operators import each_array, leaves

# PyTorch scripts some of its own forward-mode rules.
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")


def watched(array):
    return torch.from_numpy(array).requires_grad_()


def one_and_three():
    return torch.ones(1, 1, 1, requires_grad=True), torch.full((1, 1, 1), 3.0, requires_grad=True)


@pytest.mark.parametrize(("operator", "dtype"), REAL_AND_COMPLEX, ids=str)
def test_first_and_second_derivatives(rng, operator, dtype):
    function, tensors = flattened(operator, rng, dtype, watched)
    torch.manual_seed(0)
    assert torch.autograd.gradcheck(function, tensors, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, tensors, fast_mode=True, check_fwd_over_rev=True)


@pytest.mark.parametrize("operator", [each for each in DISTINCT if len(each.shapes((1, 1, 1, 1))) > 1], ids=str)
def test_each_operand_alone(rng, operator):
    function, tensors = flattened(operator, rng, "f8", torch.from_numpy)
    torch.manual_seed(0)
    for number, tensor in enumerate(tensors):

        def of_one(one, number=number):
            return sum(y.sin().sum() for y in function(*tensors[:number], one, *tensors[number + 1 :]))

        alone = [tensor.clone().requires_grad_()]
        assert torch.autograd.gradcheck(of_one, alone, fast_mode=True, check_forward_ad=True)
        assert torch.autograd.gradgradcheck(of_one, alone, fast_mode=True, check_fwd_over_rev=True)


@pytest.mark.parametrize("complex_one", range(3))
def test_one_complex_operand(rng, complex_one):
    shapes = (1, 2, 4), (3, 2, 2), (3,)
    tensors = [watched(normal(rng, shape, "c16" if n == complex_one else "f8")) for n, shape in enumerate(shapes)]
    assert torch.autograd.gradcheck(nbconv.conv, tensors, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(nbconv.conv, tensors, check_fwd_over_rev=True)


@pytest.mark.parametrize(("layout", "shape"), [("channels_last", (2, 4, 5)), ("spatial", (4, 5))])
def test_nonlinear_operators_in_other_layouts(rng, layout, shape):
    def function(x):
        y = nbconv.lrn(x, 4, alpha=0.7, layout=layout)
        return nbconv.max_pool(y, 3, stride=1, layout=layout), nbconv.adaptive_max_pool(y, 3, layout=layout)

    x = [watched(normal(rng, shape))]
    assert torch.autograd.gradcheck(function, x, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, x, check_fwd_over_rev=True)


@pytest.mark.parametrize("operator", DISTINCT, ids=str)
def test_backward_functions_are_differentiable(rng, operator):
    arrays = operator.arrays(rng, "f8", SMALL)
    given = (operator.forward(arrays), arrays)

    def function(*flat):
        tensors = iter(flat)
        return tuple(leaves(operator.backward(*each_array(lambda _: next(tensors), given))))

    tensors = list(map(watched, leaves(given)))
    np.testing.assert_equal([y.detach().numpy() for y in function(*tensors)], leaves(operator.backward(*given)))
    torch.manual_seed(0)
    assert torch.autograd.gradcheck(function, tensors, fast_mode=True, check_forward_ad=True)


def test_backward_functions_with_shapes_and_indices(rng):
    dy, w = watched(normal(rng, (1, 1, 2))), watched(normal(rng, (1, 1, 2)))

    def function(dy, w):
        grads = nbconv.conv_backward(dy, (1, 1, 3), w, wrt=iter("x"))
        assert grads[1:] == (None, None)
        return grads.x, nbconv.max_pool_backward(dy, (1, 1, 3), 2, stride=1, indices=np.array([[[1, 1]]]))

    assert torch.autograd.gradcheck(function, (dy, w), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, (dy, w), check_fwd_over_rev=True)
    assert nbconv.conv_backward(dy, (1, 1, 3), w, wrt=()) == (None, None, None)
    for call in (lambda: nbconv.conv_backward(dy, (1, 1, 3), w), lambda: nbconv.max_pool_backward(dy, (1, 1, 4), 2)):
        with pytest.raises(TypeError, match="needs the array x, not its shape"):
            call()


def test_a_gradient_penalty():
    x, w = one_and_three()
    y = nbconv.conv(x, w).sum()
    (g,) = torch.autograd.grad(y, x, create_graph=True)
    (y + g.square().sum()).backward()
    assert w.grad.item() == 7


def test_hessian_and_jvp():
    x, w = one_and_three()
    assert functional.hessian(lambda x: nbconv.conv(x, w).square().sum(), x).item() == 18
    assert functional.jvp(lambda x: nbconv.conv(x, w), x, torch.ones_like(x))[1].item() == 3


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.no_grad])
def test_a_tangent(grad_mode):
    x, w = (tensor.detach() for tensor in one_and_three())
    with forward_ad.dual_level(), grad_mode():
        dual = forward_ad.make_dual(x, torch.ones_like(x))
        assert forward_ad.unpack_dual(nbconv.conv(dual, w) + dual).tangent.item() == 4
        for call in (lambda: nbconv.Conv(w)(dual), lambda: nbconv.conv(dual, w, out=torch.empty(1, 1, 1))):
            with pytest.raises(TypeError, match="x has a tangent"):
                call()


def test_an_absent_tangent_does_not_meet_an_infinity():
    x, w = torch.tensor([[[torch.inf]]]), torch.full((1, 1, 1), 3.0)
    assert torch.func.jvp(lambda x: nbconv.conv(x, w), (x,), (torch.ones_like(x),))[1].item() == 3


def test_backward_uses_the_values_that_forward_saw():
    x, w, padding, stride = torch.ones(1, 1, 3, requires_grad=True), np.float32([[[1, 2]]]), [[1, 0]], np.array([1])
    y = nbconv.conv(x, w, padding=padding, stride=stride)
    w *= 10
    padding[0].reverse()
    stride += 1
    y.sum().backward()
    assert x.grad.tolist() == [[[3, 3, 2]]]


@pytest.mark.parametrize("operator", [each for each in DISTINCT if each.is_linear], ids=str)
def test_data_is_not_kept_for_its_own_gradient(rng, operator):
    function, (x, *others) = flattened(operator, rng, "f8", torch.from_numpy)
    h = x.requires_grad_() * 1
    (want,) = torch.autograd.grad(function(x, *others)[0].sum(), x)
    y, reference = function(h, *others)[0], weakref.ref(h)
    h.relu_()
    del h
    assert reference() is None
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], want)


def test_changing_what_is_needed_raises():
    x, w = one_and_three()
    h = x * 1
    y = nbconv.conv(h, w)
    h.relu_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_an_option_that_the_gradient_lacks_has_no_tangent_either():
    call = Call("conv", FORWARD, (("novelty", True),), ("y",))
    with pytest.raises(TypeError, match="conv has no derivative with the option novelty"):
        derivatives.push_forward(None, call, {}, {})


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
    for call in (lambda: nbconv.Conv(w)(x), lambda: nbconv.Conv(x)):
        with pytest.raises(TypeError, match=r"requires grad.*\.detach\(\)"):
            call()
    with pytest.raises(TypeError, match="out cannot be used"):
        nbconv.conv(x, w, out=torch.empty(1, 1, 3))
    with torch.no_grad():
        assert not nbconv.Conv(w)(x).requires_grad
