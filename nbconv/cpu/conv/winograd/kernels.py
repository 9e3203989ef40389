"""Winograd convolution and its weight gradient, fused box by box so that transformed data stay in cache."""

from nbconv.core.program import ConvWeights, Epilogue
from nbconv.core.shapes import ConvGeometry
from nbconv.core.views import DType, View
from nbconv.cpu.conv import halving
from nbconv.cpu.conv.epilogue import Output, finish, output
from nbconv.cpu.conv.halving import Halving, halve
from nbconv.cpu.conv.packing import Weights, describe, move_panel, sum_and_unpack
from nbconv.cpu.conv.split import (
    Round,
    expect_forward,
    expect_gradient,
    needs_staging,
    partial_sums,
    partition_boxes,
    rounds,
    task_channels,
    task_filters,
    task_partition,
)
from nbconv.cpu.conv.winograd.guard import (
    IS_SIGNED,
    IS_SURVEYED,
    IS_UNEVEN,
    add_to_margins,
    any_faint,
    glance,
    has_floors,
    has_negative,
    list_swamped,
    note_unsigned_filters,
    spoil_faint_filters,
    survey,
)
from nbconv.cpu.conv.winograd.plan import (
    MENDED_ROWS,
    Plan,
    Planned,
    Tiles,
    forward_plan,
    gradient_plan,
    packs_in_tasks,
    piece_tile,
    scheme_for,
)
from nbconv.cpu.conv.winograd.transforms import MOST_POINTS, Tile, evaluate, restore, transform_input
from nbconv.cpu.jit.compiler import Thread, Worker, kernel, routine
from nbconv.cpu.jit.records import Place, Reals, Record, is_set
from nbconv.cpu.jit.simd import any_nan, lane_count, larger, load, magnitude, relu, store, zeros
from nbconv.cpu.microkernels.dense import multiply, panel_of, panel_width
from nbconv.cpu.runtime.driver import raise_alarm
from nbconv.cpu.runtime.steps import Steps
from nbconv.cpu.runtime.tasks import Workload
from nbconv.cpu.staging.boxes import gather, shape_number
from nbconv.cpu.staging.convert import IN
from nbconv.cpu.staging.elements import Operand
from nbconv.cpu.staging.operands import operand, place, reals_in
from nbconv.cpu.staging.transfer import clear

# The way back from transformed sums magnifies their rounding error, so they are not left to grow long.
_BOXES_PER_SUM = 32


class Packing(Record):
    """A plain panel is `[piece, channel, *tap, filter]`, and a packed one `[point, piece, channel, filter]`.

    A packed panel ends with one more row, of the guard's floors.
    """

    weights: Weights
    taps: Tile
    points: int
    depth: int
    point_step: int  # an odd number of rows, so that the points fall into different cache sets
    size: int


class PackJob(Record):
    packing: Packing
    packed: Place


class ForwardJob(Record):
    plan: Plan
    x: Operand
    packing: Packing
    packed: tuple[Place, ...]  # if there is none, each task packs what it needs
    out: Output
    plain: Weights  # for summing directly
    halvings: tuple[Halving, ...]  # one for each shape of box, or none


class GradientJob(Record):
    plan: Plan
    x: Operand
    dy: Operand
    taps: Tile
    partials: Place
    round: Round


@routine
def _pack_panel(packing: Packing, number: int, plain: Reals, packed: Reals, thread: Thread) -> None:
    spare, panel, taps = thread.reals, panel_width(plain), packing.taps
    move_panel(IN, packing.weights, number, plain, thread)
    note_unsigned_filters(plain, packing.weights.depth, packed + (packing.size - panel))
    spoil_faint_filters(plain, packing.weights.depth)
    for k in range(packing.depth):
        source, target = plain + k * taps.rows * taps.columns * panel, packed + k * panel
        for m in range(0, panel, lane_count(spare)):
            evaluate(True, taps, source + m, target + m, packing.point_step, spare)


@Worker
def _pack(job: PackJob, thread: Thread, task: int) -> None:
    panel = panel_width(thread.reals)
    packed = reals_in(thread, job.packed) + task * job.packing.size
    _pack_panel(job.packing, task, thread.reals + MOST_POINTS * panel, packed, thread)


@kernel
def _transform_inputs(plan: Plan, tiles: Tiles, channels: int, spare: Reals) -> None:
    block = spare + plan.block_at
    for tile in range(tiles.count):
        source, target = block + tiles.corners[tile], spare + (plan.inputs_at + tile * plan.input_pitch)
        for c in range(0, channels, lane_count(spare)):
            transform_input(tiles.shape, source + c, target + c, plan.input_point_step, spare)


@routine
def _mend(
    job: ForwardJob, task: int, panel_number: int, floors: Reals, results: Reals, width: int, thread: Thread
) -> None:
    """Sum directly those outputs of a panel that the guard lists."""
    plan, split, panel = job.plan, job.plan.split, panel_width(results)
    number, group = task_partition(split, task)
    box = plan.boxes[shape_number(split.grid, number)]
    guard, rows, source = box.guard, thread.ints + plan.listed_at, thread.reals + plan.mending_at
    listed, sums = rows + MENDED_ROWS, source + box.source.pixels * box.source.pitch
    weights, findings = sums + MENDED_ROWS * panel, thread.reals + plan.findings_at
    was_surveyed = findings[IS_SURVEYED] != 0
    if not was_surveyed:
        gather(job.x, box.source, number, group * split.channels, split.channels, source, thread)
        survey(guard, source, split.channels, findings)
    count = list_swamped(guard, findings, floors, results, width, listed)
    if count == 0:
        return
    if was_surveyed:
        gather(job.x, box.source, number, group * split.channels, split.channels, source, thread)
    move_panel(IN, job.plain, panel_number, weights, thread)
    for first in range(0, count, MENDED_ROWS):
        height = min(MENDED_ROWS, count - first)
        for i in range(height):
            rows[i] = guard.windows.starts[listed[first + i]] * guard.pitch
        multiply(source, rows, height, guard.terms, job.plain.depth, weights, width, sums, panel, False, thread.ahead)
        for i in range(height):
            for j in range(0, width, lane_count(sums)):
                store(results + (guard.slots[listed[first + i]] + j), load(sums + (i * panel + j)))


@Worker
def _forward(job: ForwardJob, thread: Thread, task: int) -> None:
    plan, split, spare, panel = job.plan, job.plan.split, thread.reals, panel_width(thread.reals)
    number, group = task_partition(split, task)
    first_filter, filters = task_filters(split, task)
    shape = shape_number(split.grid, number)
    box = plan.boxes[shape]
    block, inputs, products = spare + plan.block_at, spare + plan.inputs_at, spare + plan.products_at
    tiles, point_size, findings = box.result_tiles, job.packing.point_step, spare + plan.findings_at

    if needs_staging(split, task, thread):
        gather(job.x, box.source, number, group * split.channels, split.channels, block, thread)
        glance(box.guard, block, split.channels, findings)
        if is_set(job.halvings):  # Threads that share a box store the same values.
            halve(job.halvings[shape], number, group * split.channels, split.channels, block, thread)
        _transform_inputs(plan, box.source_tiles, split.channels, spare)
    if plan.boxes[0].source.rank < 4:  # Boxes of more axes are too large for the cache as it is.
        expect_forward(split, task, job.x, plan.boxes[0].source, job.out.array, box.result, thread)
    for m in range(0, filters, panel):
        panel_number, weights = group * split.panels + (first_filter + m) // panel, spare + plan.panels_at
        if is_set(job.packed):
            weights = reals_in(thread, job.packed[0]) + panel_number * job.packing.size
        else:
            _pack_panel(job.packing, panel_number, weights + job.packing.size, weights, thread)
        for point in range(plan.points):
            multiply(
                inputs + point * plan.input_point_step,
                box.rows,
                tiles.count,
                box.columns + plan.starts[point],
                plan.depths[point],
                weights + (point * point_size + plan.starts[point] * panel),
                filters - m,
                products + point * plan.product_point_step,
                panel,
                False,
                thread.ahead,
            )
        width, check, floors = min(panel, filters - m), zeros(spare), weights + (job.packing.size - panel)
        for tile in range(tiles.count):
            target, source = block + (tiles.corners[tile] + m), products + tile * panel
            for j in range(0, width, lane_count(spare)):
                check += restore(False, tiles.shape, target + j, source + j, plan.product_point_step, spare)
        if findings[IS_UNEVEN] or any_nan(check) or has_floors(findings, floors):
            _mend(job, task, panel_number, floors, block + m, width, thread)
    finish(job.out, box.result, number, group * split.filters + first_filter, filters, block, thread)


@kernel
def _add_restored(
    job: GradientJob,
    sums: Reals,
    point_step: int,
    channels: int,
    width: int,
    partial: Reals,
    add: bool,
    is_signed: bool,
    spare: Reals,
) -> bool:
    """Turn one panel's transformed sums into the gradients of taps. Returns whether any is not finite, or is faint."""
    split, panel, check, is_faint = job.plan.split, panel_width(spare), zeros(spare), False
    restored, size = spare + MOST_POINTS * panel, job.taps.rows * job.taps.columns * panel
    for piece in range(job.plan.pieces):
        for channel in range(channels):
            source = sums + (piece * split.channel_chunk + channel) * panel
            target = partial + (piece * split.channels + channel) * size
            for j in range(0, width, lane_count(spare)):
                made = restored if add else target
                check += restore(True, job.taps, made + j, source + j, point_step, spare)
                is_faint |= any_faint(
                    larger(magnitude(load(made + j)), magnitude(load(made + (size - panel + j)))), spare
                )
                if not is_signed:
                    for i in range(j, size, panel):
                        store(made + i, relu(load(made + i)))
                if add:
                    for i in range(j, size, panel):
                        store(target + i, load(target + i) + load(restored + i))
    return bool(any_nan(check)) or is_faint


@Worker
def _weight_gradient(job: GradientJob, thread: Thread, task: int) -> None:
    plan, split, spare, panel = job.plan, job.plan.split, thread.reals, panel_width(thread.reals)
    partition, group = task_partition(split, task)
    first_channel, channels = task_channels(split, task)
    first_filter, filters = task_filters(split, task)
    first_box, last_box = partition_boxes(split, partition)
    block, inputs, products = spare + plan.block_at, spare + plan.inputs_at, spare + plan.products_at
    rows, taps = split.channel_chunk * plan.pieces, job.taps.rows * job.taps.columns
    depth, point_step = split.channels * plan.pieces * taps, (rows | 1) * panel
    partial = reals_in(thread, job.partials) + first_channel * taps * panel
    partial += ((partition * split.groups + group) * split.panels * panel + first_filter) * depth
    findings, margins, is_signed, is_short = spare + plan.findings_at, spare + plan.mending_at, False, False

    for number in range(first_box + job.round.start, min(first_box + job.round.stop, last_box)):
        box = plan.boxes[shape_number(split.grid, number)]
        tiles, summed = box.result_tiles, (number - first_box) % _BOXES_PER_SUM
        gather(job.x, box.source, number, group * split.channels + first_channel, channels, block, thread)
        if summed == 0:
            is_signed = is_short = False
            clear(margins, filters)
        if is_short:
            survey(box.guard, block, channels, findings)
        else:
            glance(box.guard, block, channels, findings)
        _transform_inputs(plan, box.source_tiles, channels, spare)
        gather(job.dy, box.result, number, group * split.filters + first_filter, filters, block, thread)
        is_signed = is_signed or findings[IS_SIGNED] != 0 or has_negative(box.guard, block, filters)
        if is_short or findings[IS_UNEVEN]:
            is_short = add_to_margins(box.guard, findings, block, filters, margins)
        first = plan.boxes[0]
        expect_gradient(split, task, number + 1, job.x, first.source, job.dy, first.result, thread)
        for m in range(0, filters, panel):
            width = min(panel, filters - m)
            # After a lone box nothing is carried over, so all panels can share one place in the cache.
            sums = spare + plan.panels_at + (m // panel * plan.points * point_step if last_box - first_box > 1 else 0)
            for tile in range(tiles.count):
                source, target = block + (tiles.corners[tile] + m), products + tile * panel
                for j in range(0, width, lane_count(spare)):
                    evaluate(False, tiles.shape, source + j, target + j, plan.product_point_step, spare)
            for point in range(plan.points):
                if summed == 0 and plan.depths[point] < rows:
                    clear(sums + point * point_step, rows * panel)
                # A short last chunk of channels leaves rows of junk, which are never restored.
                multiply(
                    inputs + point * plan.input_point_step,
                    box.columns + plan.starts[point],
                    plan.depths[point],
                    box.rows,
                    tiles.count,
                    products + point * plan.product_point_step,
                    width,
                    sums + (point * point_step + plan.starts[point] * panel),
                    panel,
                    summed > 0,
                    thread.ahead,
                )
            if summed == _BOXES_PER_SUM - 1 or number == last_box - 1:
                add = number - first_box >= _BOXES_PER_SUM
                if (
                    _add_restored(job, sums, point_step, channels, width, partial + m * depth, add, is_signed, spare)
                    or is_short
                ):
                    raise_alarm(thread)


def _packing(geometry: ConvGeometry, real: DType, weights: View) -> Packing:
    scheme = scheme_for(geometry, real)
    depth = scheme.pieces * geometry.channels
    described = describe(weights, real, scheme.tap_places(geometry.channels), depth * scheme.piece_taps)
    return Packing(
        weights=described,
        taps=piece_tile(scheme, real),
        points=scheme.points,
        depth=depth,
        point_step=(depth | 1) * panel_of(real),
        size=(scheme.points * (depth | 1) + 1) * panel_of(real),
    )


def _packed(steps: Steps, geometry: ConvGeometry, packing: Packing, w: ConvWeights) -> View:
    weights, panel = packing.weights, panel_of(steps.real)
    count, size = geometry.groups * weights.panels, packing.size

    def fill(packed: View) -> None:
        load = Workload(count, size, (MOST_POINTS + weights.depth) * panel, weights.count)
        steps.launch(_pack, PackJob(packing=packing, packed=place(packed)), load)

    key = w.key and (w.key, w.weights.shape, "winograd", scheme_for(geometry, steps.real).chosen)
    return steps.computed_once(key, (count, size), fill)


def _forward_plan(steps: Steps, geometry: ConvGeometry, w: ConvWeights) -> tuple[bool, Planned]:
    packs = w.key is None and packs_in_tasks(geometry, steps.real)
    return packs, forward_plan(geometry, steps.real, packs)


def forward_and_halve(
    steps: Steps, geometry: ConvGeometry, x: View, w: ConvWeights, out: View, epilogue: Epilogue
) -> View | None:
    if not halving.suits(_forward_plan(steps, geometry, w)[1].tiling):
        return None
    halved = halving.temporary_for(steps, x)
    forward(steps, geometry, x, w, out, epilogue, halved)
    return halved


def forward(
    steps: Steps,
    geometry: ConvGeometry,
    x: View,
    w: ConvWeights,
    out: View,
    epilogue: Epilogue,
    halved: View | None = None,
) -> None:
    """`halved` gets the averages of pairs of `x`."""
    packs, (plan, load, tiling) = _forward_plan(steps, geometry, w)
    packing, blocks = _packing(geometry, steps.real, w.weights), zip(tiling.shapes, plan.boxes, strict=True)
    halvings = tuple(
        halving.plan_halving(tiling, shape, box.source.steps, halved, steps.real) for shape, box in blocks if halved
    )
    packed = () if packs else (place(_packed(steps, geometry, packing, w)),)
    job = ForwardJob(
        plan=plan,
        x=operand(x, steps.real),
        packing=packing,
        packed=packed,
        out=output(out, epilogue, steps.real),
        plain=describe(w.weights, steps.real),
        halvings=halvings,
    )
    steps.launch(_forward, job, load)


def weight_gradient(steps: Steps, geometry: ConvGeometry, x: View, dy: View, out: View) -> None:
    """Raises the alarm if a sum is not finite, or if the guard cannot bound its error."""
    (plan, load, _), packing = gradient_plan(geometry, steps.real), _packing(geometry, steps.real, out)
    partials = partial_sums(steps, plan.split, packing.weights.depth)
    inputs, gradients = operand(x, steps.real), operand(dy, steps.real)
    for boxes, share in rounds(load, plan.split.grid.boxes, plan.split.partitions, _BOXES_PER_SUM):
        job = GradientJob(plan=plan, x=inputs, dy=gradients, taps=packing.taps, partials=place(partials), round=boxes)
        steps.launch(_weight_gradient, job, share)
    sum_and_unpack(steps, partials, packing.weights)
