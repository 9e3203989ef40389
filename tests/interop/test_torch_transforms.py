"""`torch.func`, compilation, export, tracing and autocast; and the tensors that must be refused."""

import io
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import func
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import nbconv
import nbconv.nn
from nbconv.interop.transforms.call import FORWARD, Call, from_text, to_text
from nbconv.interop.transforms.options import frozen
from tests.interop.calls import DISTINCT, flattened
from tests.operators import each_array, leaves

pytestmark = pytest.mark.filterwarnings(
    "ignore:`torch.jit.* is deprecated",
    "ignore:The .grad attribute of a Tensor that is not a leaf",  # `opcheck` itself reads it in PyTorch 2.16.
)
needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript")
every_operator = pytest.mark.parametrize("operator", DISTINCT, ids=str)


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def loss_of(function):
    return lambda *tensors: sum(y.sin().sum() for y in function(*tensors))


def eager_gradients(loss, tensors):
    watched = [tensor.clone().requires_grad_() for tensor in tensors]
    return torch.autograd.grad(loss(*watched), watched)


def ours(x, w):
    y = nbconv.max_pool(nbconv.conv(x, w, padding=1), 3, stride=1, padding=1)
    return nbconv.interpolate(nbconv.lrn(y, 3, alpha=0.5), x.shape[2:]).sin()


def theirs(x, w):
    y = F.max_pool2d(F.conv2d(x, w, padding=1), 3, 1, 1)
    return F.interpolate(F.local_response_norm(y, 3, 0.5), x.shape[2:], mode="bilinear").sin()


def inputs(batch=2, size=3):
    return torch.randn(batch, 2, size, 4).double(), torch.randn(3, 2, 2, 2).double()


@every_operator
def test_grad_and_jvp(rng, operator):
    function, tensors = flattened(operator, rng, "f8", torch.from_numpy)
    loss, tangents = loss_of(function), tuple(map(torch.randn_like, tensors))
    want = eager_gradients(loss, tensors)
    assert_close(func.grad(loss, tuple(range(len(tensors))))(*tensors), want)
    assert_close(func.jvp(loss, tensors, tangents)[1], sum((g * t).sum() for g, t in zip(want, tangents, strict=True)))


@every_operator
def test_vmap_of_results_and_gradients(rng, operator):
    function, tensors = flattened(operator, rng, "f8", torch.from_numpy)

    def both(*tensors):
        return *function(*tensors), func.grad(loss_of(function))(*tensors)

    for mapped in {(0,), (len(tensors) - 1,), tuple(range(len(tensors)))}:
        entries = [[torch.randn_like(t) if n in mapped else t for n, t in enumerate(tensors)] for _ in range(3)]
        stacked = [
            torch.stack(each, -1) if n in mapped else each[0] for n, each in enumerate(zip(*entries, strict=True))
        ]
        got = func.vmap(both, tuple(-1 if n in mapped else None for n in range(len(tensors))))(*stacked)
        assert_close(got, tuple(map(torch.stack, zip(*(both(*entry) for entry in entries), strict=True))))


@pytest.mark.parametrize("inner", [func.jacfwd, func.jacrev])
@pytest.mark.parametrize("outer", [func.jacfwd, func.jacrev])
def test_nested_transforms(outer, inner):
    x, w = inputs(1, 2)
    got, want = (outer(inner(lambda x, w, f=f: f(x, w).sum(), (0, 1)), (0, 1))(x, w) for f in (ours, theirs))
    assert_close(got, want)


def test_a_third_derivative():
    x, w = inputs()

    def third(f):
        return func.grad(func.jacfwd(func.grad(lambda s: f(x + s * x.cos(), w + s).sum())))(torch.tensor(0.1).double())

    assert_close(third(ours), third(theirs))


def test_per_sample_gradients():
    x, w = inputs(3)
    got, want = (func.vmap(func.grad(lambda w, x, f=f: f(x[None], w).sum()), (None, 0))(w, x) for f in (ours, theirs))
    assert_close(got, want)


class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.nbconv.call.default:
            self.calls.append(args)
        return operator(*args, **kwargs or {})


def test_vmap_over_data_is_one_call():
    x, w = inputs()
    with Recorder() as recorder:
        func.vmap(nbconv.conv, (0, None))(torch.stack([x] * 5), w)
    assert len(recorder.calls) == 1


@every_operator
def test_opcheck(rng, operator):
    function, tensors = flattened(operator, rng, "f8", torch.from_numpy)
    with Recorder() as recorder:
        eager_gradients(loss_of(function), tensors)
    assert len(recorder.calls) == 2
    for text, operands in recorder.calls:
        watched = [t.detach().clone().requires_grad_(t.is_floating_point()) for t in operands]
        torch.library.opcheck(torch.ops.nbconv.call.default, (text, watched))


def test_every_operator_compiles_into_one_graph(rng):
    cases = []
    for operator in DISTINCT:
        arrays = operator.arrays(rng, "f8", (2, 2, 4, 5))
        options = operator.options_for(arrays)
        tensors = each_array(lambda array: torch.from_numpy(array).requires_grad_(), arrays)
        cases.append((getattr(nbconv, operator.name), tensors, options))

    def everything():
        return [function(**tensors, **options) for function, tensors, options in cases]

    def results_and_gradients(function):
        ys, tensors = leaves(tuple(function())), leaves(tuple(tensors for _, tensors, _ in cases))
        return ys, torch.autograd.grad(sum(y.sin().sum() for y in ys), tensors)

    compiled = torch.compile(everything, fullgraph=True, backend="aot_eager")
    assert_close(results_and_gradients(compiled), results_and_gradients(everything), rtol=0, atol=0)


def test_changing_sizes_and_options_under_compile():
    def function(x, w, factor):
        return nbconv.interpolate(ours(x, w), scale_factor=factor)

    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    for batch, size, factor in ((2, 3, 1.5), (3, 5, 1.5), (4, 6, 2.5), (4, 6, 0.5)):
        x, w = inputs(batch, size)
        assert_close(compiled(x, w, factor), function(x, w, factor))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: nbconv.conv(x, w, stride=(3, 2), padding=((0, 1), 2), dilation=2),
        lambda x, w: nbconv.conv(x, w, stride=(4, 1), padding="same"),
        lambda x, w: nbconv.conv_transpose(x, w[:2], stride=(1, 3), padding=1, output_padding=(0, 2)),
        lambda x, w: nbconv.im2col(x, 2, stride=3),
        lambda x, w: nbconv.max_pool(x, 2, stride=3, padding=1, ceil_mode=True, return_indices=True)[1],
        lambda x, w: nbconv.avg_pool(x.movedim(1, -1), (3, 2), ceil_mode=True, layout="channels_last"),
        lambda x, w: nbconv.unpool(x, 3, stride=2, padding="same"),
        lambda x, w: nbconv.adaptive_max_pool(nbconv.lrn(x, 3), 3),
        lambda x, w: nbconv.interpolate(nbconv.lrn(x, 3), scale_factor=(2.0, 3)),
        lambda x, w: nbconv.interpolate(x, 5),
    ],
)
def test_symbolic_sizes_stay_symbolic(function):
    w = torch.empty(3, 2, 2, 2, device="meta")
    graph = make_fx(lambda x: function(x, w), tracing_mode="symbolic", _allow_non_fake_inputs=True)
    nodes = list(graph(torch.empty(5, 2, 7, 9, device="meta")).graph.nodes)
    x, y = nodes[0].meta["val"], nodes[-1].args[0].meta["val"]
    for size in range(4, 12):
        shape = (size + 1, 2, size, 16 - size)
        values = {x.shape[axis].node.expr: shape[axis] for axis in (0, 2, 3)}
        assert all(symbol.is_Symbol for symbol in values)
        values[x.shape[1].node.expr] = 2
        predicted = [length if isinstance(length, int) else length.node.expr.subs(values) for length in y.shape]
        assert predicted == list(function(torch.empty(shape, device="meta"), w).shape)


def test_compiled_graphs_leave_a_call_out_of_cuda_graphs():
    from torch._inductor import config, utils

    graph = make_fx(lambda x, w: nbconv.conv(x, w))(*inputs())
    with config.patch(graph_partition=False):  # With partitions, the same tag cuts the graph there.
        assert utils.get_first_incompatible_cudagraph_node(graph).target is torch.ops.nbconv.call.default


def test_backward_functions_and_splitting_compile():
    def function(x, w):
        weights = nbconv.OctaveWeights.split(w, alpha_in=0)
        grads = nbconv.octave_conv_backward(nbconv.octave_conv(x, None, weights), x, None, weights)
        return grads, nbconv.conv_backward(nbconv.conv(x, w), x.shape, w, wrt="x")

    x, w = inputs()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*lru_cache")  # Dynamo's, about `array_api_compat`
        assert_close(torch.compile(function, fullgraph=True, backend="aot_eager")(x, w), function(x, w))


def test_an_option_from_numpy_breaks_the_graph_and_is_not_kept():
    (x, w), stride = inputs(), np.array([1, 2])
    compiled = torch.compile(lambda x: nbconv.conv(x.sin(), w, stride=stride), backend="eager")
    for _ in range(2):
        assert_close(compiled(x), F.conv2d(x.sin(), w, stride=stride.tolist()))
        stride += 1


def test_options_of_every_kind_survive_as_text():
    given = [[1, [2, np.int8(3)]], range(2), np.float32([1.1]), np.str_("same"), None, True, 1j, 2.0]
    want = ((1, (2, np.int8(3))), (0, 1), (np.float32(1.1),), "same", None, True, 1j, 2.0)
    call, _ = from_text(to_text(Call("conv", FORWARD, (("option", frozen(given)),), ("y",)), ("x",)))
    assert repr(call.options) == repr((("option", want),))


def test_a_first_call_may_come_under_compile():
    script = """if True:
        import torch, nbconv
        pool = torch.compile(lambda x: nbconv.avg_pool(x, 2), fullgraph=True, backend="eager")
        assert pool(torch.ones(1, 1, 4, device="meta")).shape == (1, 1, 2)
    """
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(nbconv.__file__).parents[1])


def test_transforms_under_compile():
    x, w = inputs()

    def transformed(f):
        gradient = func.vmap(func.grad(lambda x: f(x[None], w).sum()))(x)
        return gradient, func.jvp(lambda w: f(x, w), (w,), (w.cos(),))[1]

    def pooled(conv, pool):
        return lambda x, w: pool(conv(x, w), 2).sin()

    got = torch.compile(transformed, fullgraph=True, backend="aot_eager")(pooled(nbconv.conv, nbconv.avg_pool))
    assert_close(got, transformed(pooled(F.conv2d, F.avg_pool2d)))


class Network(torch.nn.Module):
    def forward(self, x, w):
        return ours(x, w)


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_any_batch_size(strict):
    sizes = {"x": {0: torch.export.Dim("batch")}, "w": None}
    stored = io.BytesIO()
    torch.export.save(torch.export.export(Network(), inputs(), dynamic_shapes=sizes, strict=strict), stored)
    loaded, (x, w) = torch.export.load(stored).module(), inputs(5)
    assert_close(loaded(x, w), theirs(x, w))
    assert_close(*(eager_gradients(lambda x, w, f=f: f(x, w).sum(), (x, w)) for f in (loaded, theirs)))


def test_the_stored_form_of_a_call_lasts():
    text = "(1, 'gemm', 'forward', ('a', 'b'), ('y',), {'alpha': {'float64': 2.0}, 'trans_a': True}, False)"
    assert to_text(*from_text(text)) == text
    (y,) = torch.ops.nbconv.call(text, [torch.tensor([[1.0], [2.0]]), torch.ones(2, 1)])
    assert_close(y, torch.tensor([[6.0]]).double())
    with pytest.raises(ValueError, match="newer nbconv"):
        from_text(text.replace("(1,", "(2,"))


@pytest.mark.parametrize("tracer", ["fx", "make_fx", "pre_dispatch", pytest.param("jit", marks=needs_torchscript)])
def test_tracers_record_the_call_or_raise(tracer):
    def traced(function):
        if tracer == "fx":
            return torch.fx.symbolic_trace(function)
        if tracer == "jit":
            return torch.jit.trace(function, inputs())
        return make_fx(function, pre_dispatch=tracer == "pre_dispatch")(*inputs())

    x, w = inputs()
    assert_close(traced(lambda x, w: nbconv.conv(x, w, stride=[1, 2]))(x, w), F.conv2d(x, w, stride=[1, 2]))
    layer = nbconv.Conv(w)
    with pytest.raises(TypeError, match=r"x is (being traced|a torch\.fx proxy)"):
        traced(lambda x, w: layer(x))


@needs_torchscript
def test_jit_trace_refuses_to_fix_a_size():
    with pytest.raises(TypeError, match="would fix an option"):
        torch.jit.trace(lambda x: nbconv.interpolate(x, x.shape[2:]), inputs()[0])


@every_operator
def test_meta_tensors_get_shapes(rng, operator, layout):
    arrays = operator.arrays(rng, "f2", (2, 2, 4, 5))
    if layout == "channels_last" and operator.name != "gemm":
        arrays = each_array(lambda a: np.moveaxis(a, 1, -1) if a.ndim > 2 else a, arrays)
    arguments = arrays | operator.options_for(arrays, layout) | ({} if operator.name == "gemm" else {"layout": layout})
    names = [name for name in arguments if name in arrays or name == "indices"]
    meta = {name: each_array(lambda a: torch.from_numpy(a).to("meta"), arguments[name]) for name in names}
    got, want = (leaves(getattr(nbconv, operator.name)(**arguments | given)) for given in (meta, {}))
    assert [(y.shape, y.dtype) for y in got] == [(y.shape, torch.float16) for y in want]


def test_shape_errors_name_the_callers_shapes():
    with pytest.raises(ValueError, match=r"7, 3, 5"):
        nbconv.conv(torch.empty(7, 3, 5, device="meta"), torch.empty(1, 2, 1, device="meta"))


@every_operator
def test_bfloat16_is_rounded_once(rng, operator):
    function, tensors = flattened(operator, rng, "f4", lambda a: torch.from_numpy(a).bfloat16().requires_grad_())
    wide = [tensor.detach().float().requires_grad_() for tensor in tensors]
    got, want = function(*tensors), function(*wide)
    got += torch.autograd.grad(got, tensors, got)
    want += torch.autograd.grad(want, wide, [y.bfloat16().float() for y in want])
    assert_close(got, tuple(y.bfloat16() for y in want), rtol=0, atol=0)


def test_autocast():
    x, w = (tensor.float().requires_grad_() for tensor in inputs())
    with torch.autocast("cpu"):
        y, pooled, wide = nbconv.conv(x, w), nbconv.max_pool(x, 2), nbconv.conv(x.double(), w.double())
        from_numpy = nbconv.conv(x.detach(), w.detach().numpy())
    want = nbconv.conv(x.bfloat16().float(), w.bfloat16().float()).bfloat16()
    assert_close((y, from_numpy), (want, want), rtol=0, atol=0)
    assert (pooled.dtype, wide.dtype) == (torch.float32, torch.float64)
    assert_close(torch.autograd.grad(y.sum(), w), torch.autograd.grad(want.sum(), w), rtol=0, atol=0)


class Doubled(torch.Tensor):
    """Its values are twice what its memory holds, and it knows no operator."""

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return NotImplemented


class Tagged(torch.Tensor):
    pass


@pytest.mark.filterwarnings("ignore:.*(prototype|deprecated|MaskedTensor)")
def test_tensors_that_are_not_their_memory_raise():
    x, w = torch.ones(1, 1, 4), torch.ones(1, 1, 1)
    unusual = [
        torch.Tensor._make_subclass(Doubled, x),
        torch.masked.masked_tensor(x, x > 0),
        torch.nested.nested_tensor([x[0]]),
        torch.nested.nested_tensor([x[0]], layout=torch.jagged),
        torch.quantize_per_tensor(x, 0.5, 0, torch.qint8),
        x.to_sparse(),
        x.to_mkldnn(),
    ]
    for tensor in unusual:
        with pytest.raises((TypeError, NotImplementedError)):
            nbconv.conv(tensor, w)
        with pytest.raises(TypeError, match="cannot be viewed as a NumPy array"):
            nbconv.Conv(w)(tensor)
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage has been freed"):
        nbconv.conv(x, w)


def test_wrappers_work_in_plain_operators_and_raise_elsewhere():
    x, w = inputs()

    def changed_through_a_view(conv):
        def function(x):
            h = x.clone()
            h[0].mul_(2)
            return conv(h)

        return function

    got = func.functionalize(changed_through_a_view(lambda h: nbconv.conv(h, w)))(x)
    assert_close(got, changed_through_a_view(lambda h: F.conv2d(h, w))(x))
    for transform in (func.functionalize, func.vmap):
        for call in (nbconv.Conv(w), lambda x: nbconv.ndimage.convolve(x, np.ones([1] * x.ndim))):
            with pytest.raises(TypeError, match="wraps another"):
                transform(call)(x)


def test_a_subclass_that_only_tags_is_kept():
    x, w = inputs()
    y = nbconv.conv(x.as_subclass(Tagged), w.requires_grad_())
    assert type(y) is Tagged
    assert_close(y.as_subclass(torch.Tensor), F.conv2d(x, w))
    assert_close(torch.autograd.grad(y.sum(), w)[0].tolist(), torch.autograd.grad(F.conv2d(x, w).sum(), w)[0].tolist())


def test_a_subclass_with_functions_of_its_own_is_asked():
    class Strict(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if function is torch.ops.nbconv.call.default:
                raise NotImplementedError("unknown function")
            return super().__torch_function__(function, types, args, kwargs)

    x, w = inputs()
    with pytest.raises(NotImplementedError, match="unknown function"):
        nbconv.conv(x.as_subclass(Strict), w)
