"""Race nbconv against cuDNN, through PyTorch, on a GPU. A ratio is PyTorch's time over ours.

Each row is timed twice: as *calls* one after another, which a slow launch from Python can limit; and as *kernels*
alone, queued behind other work. Targets are held against the calls.
"""

import argparse
import statistics
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

import nbconv
from bench import layers

CALLS = 10
GROUPS = {  # with the least geometric mean of our ratios, or for streams of our shares of the bandwidth
    "dense": (layers.THREE_BY_THREE + layers.OTHER_DENSE + layers.TRANSPOSED, 0.8),
    "thin": (layers.THIN, 1.0),
    "backward": (layers.THREE_BY_THREE + layers.OTHER_DENSE + layers.THIN, None),
    "stream": ([stream for stream in layers.STREAMS if stream.operator != "lrn"], 0.7),
    "lrn": ([stream for stream in layers.STREAMS if stream.operator == "lrn"], None),
}


class Race(NamedTuple):
    """Each call returns a list of tensors; ours are in `layout`, and the peer's channels first."""

    layout: str
    ours: Callable
    peer: Callable
    moved: int  # bytes of input and output


def _peer_stream(stream):
    rank, options = len(stream.shape) - 2, stream.options
    if stream.operator == "unpool":
        return partial(F.interpolate, scale_factor=options["kernel_size"])
    if stream.operator == "interpolate":
        return partial(F.interpolate, mode=("bilinear", "trilinear")[rank - 2], **options)
    return partial(
        getattr(F, "local_response_norm" if stream.operator == "lrn" else f"{stream.operator}{rank}d"), **options
    )


def race(case, layout, backward, device):
    """Both sides get the same memory: a channels-last array, with its axes moved, is PyTorch's channels-last format."""
    is_stream = isinstance(case, layers.Stream)
    arrays = layers.arranged(layout, (case.data(),) if is_stream else case.data())
    tensors = [torch.from_numpy(array).to(device) for array in arrays]
    views = [tensor.movedim(-1, 1) if layout == "channels_last" else tensor for tensor in tensors]
    if is_stream:
        ours = partial(getattr(nbconv, case.operator), *tensors, layout=layout, **case.options)
        peer = partial(_peer_stream(case), *views)
    elif backward:
        ours = partial(nbconv.conv_backward, tensors[2], *tensors[:2], layout=layout, **case.options)
        rank = len(case.size)
        options = [[case.options[name]] * rank for name in ("stride", "padding", "dilation")]
        rest = None, *options, False, [0] * rank, case.groups, [True, True, False]
        peer = partial(torch.ops.aten.convolution_backward, views[2], *views[:2], *rest)
    else:
        prepare = nbconv.ConvTranspose if case.transposed else nbconv.Conv
        ours = partial(prepare(tensors[1], layout=layout, **case.options), tensors[0])
        peer = partial(getattr(F, f"conv{'_transpose' * case.transposed}{len(case.size)}d"), *views[:2], **case.options)
    results = layers.flat(ours())
    for got, want in zip(results, layers.flat(peer())[: len(results)], strict=True):
        got = got.movedim(-1, 1) if layout == "channels_last" else got
        if got.shape != want.shape or not (got - want).norm() <= 1e-4 * want.norm():
            sys.exit(f"{case}, {layout}: nbconv disagrees with PyTorch")
    return Race(layout, ours, peer, tensors[0].nbytes + results[0].nbytes)


def seconds(call, ahead=None):
    """For one call. `ahead` keeps the GPU busy while the launches are queued."""
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    call()
    torch.cuda.synchronize()
    if ahead:
        ahead()
    start.record()
    for _ in range(CALLS):
        call()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) / 1e3 / CALLS


def with_tf32(call):
    def run():
        torch.backends.cudnn.allow_tf32 = True
        call()
        torch.backends.cudnn.allow_tf32 = False

    return run


def run_group(name, races, rounds, bandwidth, ahead):
    """Prints each row. Returns whether the group's target is met."""
    print(f"\n{name:56}    calls  ratio  TF32 bandwidth |  kernels  ratio  TF32 bandwidth")
    scores, target = [], GROUPS[name][1]
    for case, (layout, ours, peer, moved) in races:
        cells = []
        for busy in (None, ahead):
            table = [[seconds(call, busy) for call in (ours, peer, with_tf32(peer))] for _ in range(rounds)]
            time, strict, tf32 = map(statistics.median, zip(*table, strict=True))
            share = moved / time / bandwidth
            cells.append(f"{time * 1e6:6.0f} us {strict / time:5.2f}x {tf32 / time:4.2f}x {share:9.0%}")
            if busy is None:
                scores.append(share if name == "stream" else strict / time)
        print(f"  {case!s:48}{layout[9:]:6}{' |'.join(cells)}", flush=True)
    mean = statistics.geometric_mean(scores)
    met = target is None or mean >= target
    print(f"  geometric mean {mean:.2f}" + (f", target {target}: {'met' if met else 'MISSED'}" if target else ""))
    return met


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    if not torch.cuda.is_available():
        sys.exit("bench.gpu: PyTorch sees no GPU")
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    source, target = (torch.zeros(1 << 26, device="cuda") for _ in range(2))
    copy = partial(target.copy_, source)
    copying = min(seconds(copy) for _ in range(rounds))
    bandwidth = 2 * source.nbytes / copying
    print(f"{torch.cuda.get_device_name()}, cuDNN {torch.backends.cudnn.version()}; copies {bandwidth / 1e9:.0f} GB/s")

    def ahead():
        for _ in range(1 + int(0.02 / copying)):
            copy()

    missed = []
    for name, (cases, _) in GROUPS.items():
        races = ((case, race(case, layout, name == "backward", "cuda")) for case in cases for layout in layers.LAYOUTS)
        if not run_group(name, races, rounds, bandwidth, ahead):
            missed.append(name)
    if missed:
        sys.exit(f"targets missed: {', '.join(missed)}")


if __name__ == "__main__":
    main()
