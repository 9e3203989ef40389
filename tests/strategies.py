from hypothesis import strategies as st

MODES = ["zeros", "reflect", "symmetric", "replicate", "circular"]
layouts = st.sampled_from(["channels_first", "channels_last"])
seeds = st.integers(0, 2**32 - 1)


@st.composite
def windows(draw, modes=MODES):
    """Lengths, a kernel that fits them, and sliding-window options."""
    rank = draw(st.sampled_from([1, 1, 2, 2, 2, 3, 3, 4, 5]))

    def per_axis(values):
        return draw(st.lists(values, min_size=rank, max_size=rank))

    most = 4 if rank < 4 else 2
    kernel, stride, dilation = per_axis(st.integers(1, most)), per_axis(st.integers(1, 3)), per_axis(st.integers(1, 3))
    if rank > 1 and draw(st.booleans()):
        kernel[-2:], stride[-2:] = [3, 3], [1, 1]
    pads = per_axis(st.tuples(st.integers(0, most + 1), st.integers(0, most + 1)))
    spare = per_axis(st.integers(0, [20, 12, 5, 2, 1][rank - 1]))
    lengths = [max(1, d * (k - 1) + 1 - sum(p)) + s for k, d, p, s in zip(kernel, dilation, pads, spare, strict=True)]
    padding = draw(st.sampled_from([pads, pads, "same", "full"][: 4 if rank < 4 else 3]))
    options = {"stride": stride, "padding": padding, "dilation": dilation}
    return lengths, kernel, options | {"padding_mode": per_axis(st.sampled_from(modes))}


@st.composite
def convolutions(draw):
    """The shapes of `x` and `w`, and options."""
    lengths, kernel, options = draw(windows())
    counts = st.sampled_from([1, 1, 2, 3, 9, 17] if len(lengths) < 4 else [1, 2, 3])
    batch, groups = draw(st.integers(1, 3)), draw(st.sampled_from([1, 1, 2, 3, 10] if len(lengths) < 4 else [1, 2]))
    channels, filters = draw(counts), draw(counts)
    return (batch, groups * channels, *lengths), (groups * filters, channels, *kernel), options | {"groups": groups}


@st.composite
def images(draw, lengths=None):
    """A shape `(N, C, *spatial)`."""
    if lengths is None:
        rank = draw(st.sampled_from([1, 2, 2, 2, 3, 4, 5]))
        lengths = draw(st.lists(st.integers(1, [70, 24, 7, 4, 3][rank - 1]), min_size=rank, max_size=rank))
    return (draw(st.integers(1, 3)), draw(st.sampled_from([1, 2, 3, 4, 9, 17, 35])), *lengths)


@st.composite
def resizings(draw):
    """A shape, and another spatial size of the same rank."""
    shape = draw(images())
    return shape, [draw(st.integers(1, 2 * length + 2)) for length in shape[2:]]


@st.composite
def pools(draw):
    """A shape, and options with explicit padding that is mostly, but not always, narrower than the kernel."""
    lengths, kernel, options = draw(windows())
    padding = [(draw(st.integers(0, size // 2)), draw(st.integers(0, size - 1))) for size in kernel]
    lengths = [max(n, d * (k - 1)) for n, k, d in zip(lengths, kernel, options["dilation"], strict=True)]
    shared = {name: options[name] for name in ("stride", "dilation")}
    return draw(images(lengths)), {
        "kernel_size": kernel,
        "padding": padding,
        "ceil_mode": draw(st.booleans()),
        **shared,
    }
