"""Calls of every operator, far from a network's layers, against PyTorch, SciPy or NumPy. Channels are first."""

import math
from functools import partial

import numpy as np
import scipy.ndimage
import torch
import torch.nn.functional as F

import nbconv
from bench.layers import flat
from bench.races import Contender, Race

LEAST_ELEMENTS, MOST_ELEMENTS, MOST_WORK = 20_000, 8_000_000, 1e9


def _normal(*shape, dtype="f4"):
    values = np.random.default_rng(len(shape)).standard_normal((*shape, 1 + (dtype == "c8")), np.float32)
    return values.view(dtype)[..., 0] if dtype == "c8" else values[..., 0].astype(dtype)


def _as_arrays(results):
    return [torch.as_tensor(each).detach().resolve_conj().numpy() for each in flat(results)]


def _race(name, ours, **peers):
    peers = {peer: Contender(call, _as_arrays) for peer, call in peers.items()}
    return Race(name, (0, 0), {"nbconv": Contender(ours, _as_arrays)}, peers)


def _against_torch(name, peer, arrays, is_backward=False, **options):
    described = (f"{key[0]}{value}" for key, value in options.items() if value != 1)
    shapes = ("x".join(map(str, array.shape)) for array in arrays)
    label = " ".join([name + "_backward" * is_backward, *shapes, *described, *["complex"] * np.iscomplexobj(arrays[0])])
    tensors = [torch.from_numpy(array).requires_grad_(is_backward) for array in arrays]
    if not is_backward:
        return _race(label, partial(getattr(nbconv, name), *arrays, **options), torch=partial(peer, *tensors))
    y = peer(*tensors)
    if name.endswith("max_pool"):  # PyTorch has kept its indices too.
        options["indices"] = getattr(nbconv, name)(*arrays, **options, return_indices=True)[1]
    ours = partial(getattr(nbconv, f"{name}_backward"), y.detach().contiguous().numpy(), *arrays, **options)
    return _race(label, ours, torch=partial(torch.autograd.grad, y, tensors, y.detach(), retain_graph=True))


def _like_torch(name, arrays, is_backward=False, **options):
    """For an operator that PyTorch has under the same name and options."""
    peer = partial(getattr(F, f"{name}{arrays[0].ndim - 2}d"), **options)
    return _against_torch(name, peer, arrays, is_backward, **options)


def _by_parts(name, x, w, **options):
    convolve, parts = partial(nbconv.conv, w=w, **options), np.concatenate([x.real, x.imag])
    race = _race(name, partial(convolve, x), **{"our two real parts": partial(convolve, parts)})
    return race._replace(comparable=False)


def cliffs():
    yield _like_torch("adaptive_avg_pool", [_normal(32, 512, 7, 7)], output_size=1)
    yield _like_torch("conv_transpose", [_normal(1, 2050, 200), _normal(2050, 1, 2048)], stride=512)
    yield _like_torch("conv_transpose", [_normal(1, 4, 4, 4), _normal(4, 1, 64, 64)], stride=64)
    yield _by_parts("conv complex 1024x1024, real k3", _normal(1, 1, 1024, 1024, dtype="c8"), _normal(1, 1, 3, 3))
    yield _by_parts(
        "conv complex 2000000, real k161 s8", _normal(1, 1, 2_000_000, dtype="c8"), _normal(1, 1, 161), stride=8
    )
    for a, b in (((2000, 1, 256), (2000, 256, 1)), ((100_000, 3, 3),) * 2):
        pair = _normal(*a), _normal(*b)
        yield _race(f"gemm {'x'.join(map(str, a))}", partial(nbconv.gemm, *pair), numpy=partial(np.matmul, *pair))
    yield _like_torch("conv", [_normal(5000, 64, 2, 2), _normal(64, 1, 3, 3)], padding=1, groups=64)
    pair = _normal(32, 32), _normal(3, 3)
    yield _race(
        "ndimage.correlate 32x32 k3",
        partial(nbconv.ndimage.correlate, *pair),
        scipy=partial(scipy.ndimage.correlate, *pair),
    )
    x = _normal(200_000)
    for name, peer in (("avg_pool", scipy.ndimage.uniform_filter1d), ("max_pool", scipy.ndimage.maximum_filter1d)):
        ours = partial(getattr(nbconv, name), x, 5000, stride=1, layout="spatial")
        yield _race(f"{name} 200000 k5000 s1", ours, scipy=lambda peer=peer: peer(x, 5000)[2500:-2499])


class _Draw:
    """Sizes are drawn evenly in their logarithm."""

    def __init__(self):
        self._rng = np.random.default_rng(0)

    def size(self, least, most):
        return int(math.exp(self._rng.uniform(math.log(least), math.log(most + 1))))

    def pick(self, *choices):
        return choices[self._rng.integers(len(choices))]

    def shape(self, ranks=(1, 2, 3)):
        rank = self.pick(*ranks)
        while True:
            shape = (
                self.size(1, 300),
                self.size(1, 300),
                *(self.size(2, (2e6, 2000, 200)[rank - 1]) for _ in range(rank)),
            )
            if LEAST_ELEMENTS < math.prod(shape) < MOST_ELEMENTS:
                return shape

    def window(self, shape):
        kernel = self.size(1, min(*shape[2:], 3000))
        return kernel, self.pick(1, kernel, self.size(1, kernel))


def _convolution(name, draw, is_backward):
    shape, dtype = draw.shape(), draw.pick("f4", "f4", "f4", "c8")
    (kernel, stride), groups, rank = draw.window(shape), draw.pick(1, 1, shape[1]), len(shape) - 2
    other, spread = draw.size(1, 200 if groups == 1 else 2), stride ** (rank if name == "conv_transpose" else -rank)
    w_shape = (groups * other, shape[1] // groups) if name == "conv" else (shape[1], other)
    work = math.prod(shape) * min(spread, 1) * other * kernel**rank
    # PyTorch may unroll a whole sample's windows.
    is_small = (
        max(math.prod(shape) * spread * other * groups / shape[1], work / other / 20, math.prod(w_shape) * kernel**rank)
        < MOST_ELEMENTS
    )
    if work < MOST_WORK and is_small:
        arrays = _normal(*shape, dtype=dtype), _normal(*w_shape, *[kernel] * rank, dtype=dtype)
        return _like_torch(name, arrays, is_backward, stride=stride, groups=groups)


def _pool(name, draw, is_backward):
    shape = draw.shape()
    if name.startswith("adaptive"):
        return _like_torch(name, [_normal(*shape)], is_backward, output_size=draw.size(1, min(shape[2:])))
    kernel, stride = draw.window(shape)
    if math.prod(shape) * (kernel / stride) ** (len(shape) - 2) < MOST_WORK / 10:
        return _like_torch(name, [_normal(*shape)], is_backward, kernel_size=kernel, stride=stride)


def _resizing(name, draw, is_backward):
    shape = draw.shape()
    rank, factor = len(shape) - 2, draw.size(10, 1000) / 100
    size = [max(int(length * factor), 1) for length in shape[2:]]
    if name == "unpool":
        factor = draw.size(2, 30)
        options, peer = {"kernel_size": factor}, partial(F.interpolate, scale_factor=factor)
    else:
        mode = draw.pick("nearest-exact", ("linear", "bilinear", "trilinear")[rank - 1], *["bicubic"] * (rank == 2))
        options, peer = {"size": size, "mode": mode}, partial(F.interpolate, size=size, mode=mode)
    if math.prod(shape) * factor**rank < MOST_ELEMENTS:
        race = _against_torch(name, peer, [_normal(*shape)], is_backward, **options)
        return race._replace(comparable=name == "unpool")  # PyTorch's float32 coordinates are inexact on long axes.


def _columns(name, draw, is_backward):
    shape = draw.shape([2])
    kernel, stride = draw.window(shape)
    options = {"kernel_size": kernel, "stride": stride}
    sizes = nbconv.pool_shape(shape, **options)[2:]
    columns = (shape[0], shape[1] * kernel**2, *sizes)
    if math.prod(columns) > MOST_ELEMENTS:
        return None
    if name == "im2col":
        return _against_torch(
            name, lambda x: F.unfold(x, **options).view(columns), [_normal(*shape)], is_backward, **options
        )
    options["output_size"] = shape[2:]
    return _against_torch(name, lambda x: F.fold(x.flatten(2), **options), [_normal(*columns)], is_backward, **options)


def _product(name, draw, is_backward):
    stack, (rows, depth, columns) = draw.pick(1, draw.size(1, 1e5)), (draw.size(1, 3000) for _ in range(3))
    elements, dtype = stack * (rows * depth + depth * columns + rows * columns), draw.pick("f4", "f4", "c8")
    if LEAST_ELEMENTS < elements < MOST_ELEMENTS and stack * rows * depth * columns < MOST_WORK:
        arrays = _normal(stack, rows, depth, dtype=dtype), _normal(stack, depth, columns, dtype=dtype)
        return _against_torch(name, torch.matmul, arrays, is_backward)


def _normalisation(name, draw, is_backward):
    size = draw.size(1, 40)
    return _against_torch(
        name, partial(F.local_response_norm, size=size), [_normal(*draw.shape())], is_backward, size=size
    )


def _unpooling(name, draw, is_backward):
    shape = draw.shape()
    kernel, rank = draw.size(2, min(*shape[2:], 8)), len(shape) - 2
    x, indices = nbconv.max_pool(_normal(*shape), kernel, return_indices=True)
    if x.size * 10 > LEAST_ELEMENTS:
        peer = partial(
            getattr(F, f"max_unpool{rank}d"),
            indices=torch.from_numpy(indices),
            kernel_size=kernel,
            output_size=shape[2:],
        )
        tensor = torch.from_numpy(x).requires_grad_(is_backward)
        ours, theirs = partial(nbconv.max_unpool, x, indices, shape[2:]), partial(peer, tensor)
        if is_backward:
            y = theirs()
            ours = partial(nbconv.max_unpool_backward, y.detach().numpy(), x, indices, shape[2:])
            theirs = partial(torch.autograd.grad, y, tensor, y.detach(), retain_graph=True)
        return _race(f"{name}{'_backward' * is_backward} {'x'.join(map(str, shape))} k{kernel}", ours, torch=theirs)


# Each gives a race, or None if what it drew is too large.
MAKERS = {
    **dict.fromkeys(["conv", "conv_transpose"], _convolution),
    **dict.fromkeys(["max_pool", "avg_pool", "adaptive_max_pool", "adaptive_avg_pool"], _pool),
    **dict.fromkeys(["unpool", "interpolate"], _resizing),
    **dict.fromkeys(["im2col", "col2im"], _columns),
    "gemm": _product,
    "lrn": _normalisation,
    "max_unpool": _unpooling,
}


def random_calls(count):
    draw, names = _Draw(), [*MAKERS, "conv", "conv_transpose"]
    for number in range(count):
        name = names[number % len(names)]
        while not (race := MAKERS[name](name, draw, number // len(names) % 2 == 1)):
            pass
        yield race
