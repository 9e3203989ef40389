"""Writes a full run into the docs, as tables and a chart."""

import datetime
import math
import platform
import re
from importlib.metadata import version
from pathlib import Path

from nbconv.cpu import targets, tuning

DOCS = Path(__file__).parent.parent / "docs"
MARKER = "<!-- The rest of this page is written by `make bench ARGS=--publish`. -->\n"
LIBRARIES = "numba", "numpy", "scipy", "torch", "onnxruntime", "openvino", "ncnn", "opencv-python-headless"
LONGEST_TABLE = 40  # of a larger group, only the rows that a peer wins, or that miss its target, are listed


def _processor():
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{found[1] if found else platform.processor()} ({targets.HOST.processor}, {tuning.KIND})"


def _tables(outcomes, budgets, method):
    versions = ", ".join(f"{name} {version(name)}" for name in LIBRARIES)
    yield f"\nMeasured on {datetime.date.today()}: {_processor()}, Python {platform.python_version()}, {versions}."
    yield f"{method}\n\n| Group | What runs | Geometric mean | Worst | Targets | |\n|---|---|---|---|---|---|"
    for each in outcomes:
        group = each.group
        targets = f"{group.mean_target:.3g}x, {group.worst_target:.3g}x"
        verdict = "met" if each.met else "**missed**"
        yield f"| {each.name} | {group.description} | {each.mean:.2f}x | {each.worst:.2f}x | {targets} | {verdict} |"
    yield "\n### Budgets\n\n| Budget | Measured | Limit | |\n|---|---|---|---|"
    for name, measured, limit, unit in budgets:
        yield f"| {name} | {measured:.3g} {unit} | {limit} {unit} | {'met' if measured <= limit else '**missed**'} |"
    for each in outcomes:
        is_long, least = len(each.rows) > LONGEST_TABLE, max(0.85, each.group.worst_target)
        rows = [row for row in each.rows if not is_long or min(result.ratio for result in row[1]) < least]
        yield f"\n### {each.name}\n"
        if not rows:
            yield f"None of {len(each.rows)} rows is under {least:.3g}x."
            continue
        if is_long:
            yield f"Of {len(each.rows)} rows, those under {least:.3g}x:\n"
        columns = "Layer", *each.group.columns, "Fastest peer"
        yield f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}"
        for name, results in rows:
            if target := results[0].target:
                name += f" (target {target:.3g}x{', **missed**' * (results[0].ratio < target)})"
            cells = (
                f"{r.seconds * 1e3:.3g} ms, {'**' * (r.ratio < 1)}{r.ratio:.2f}x{'**' * (r.ratio < 1)}" for r in results
            )
            yield f"| {name} | {' | '.join(cells)} | {', '.join(dict.fromkeys(r.peer for r in results))} |"


def _chart(outcomes):
    def place(ratio):
        return round(150 + 90 * math.log2(min(max(ratio, 0.5), 32) / 0.5))

    bottom = 34 + 24 * len(outcomes)
    yield f'<svg xmlns="http://www.w3.org/2000/svg" width="720" height="{bottom + 26}"'
    yield '  font-family="sans-serif" font-size="13">'
    yield '<rect width="100%" height="100%" fill="white"/>'
    yield '<text x="150" y="18">Speed over the fastest peer: each layer (dots) and the geometric mean (bar)</text>'
    for ratio in (0.5, 1, 2, 4, 8, 16, 32):
        yield f'<path d="M{place(ratio)} 28V{bottom}" stroke="{"black" if ratio == 1 else "#ddd"}"/>'
        yield f'<text x="{place(ratio)}" y="{bottom + 16}" text-anchor="middle">{ratio}x{"+" * (ratio == 32)}</text>'
    for number, each in enumerate(outcomes):
        y = 44 + 24 * number
        yield f'<text x="135" y="{y + 4}" text-anchor="end">{each.name}</text>'
        for ratio in each.ratios:
            colour = "#1f77b4" if ratio >= 1 else "#d95f02"
            yield f'<circle cx="{place(ratio)}" cy="{y}" r="4" fill="{colour}" opacity=".5"/>'
        yield f'<path d="M{place(each.mean)} {y - 9}v18" stroke="black" stroke-width="3"/>'
    yield "</svg>"


def publish(outcomes, budgets, method):
    page = DOCS / "performance.md"
    page.write_text(page.read_text().split(MARKER)[0] + MARKER + "\n".join(_tables(outcomes, budgets, method)) + "\n")
    (DOCS / "pictures" / "speed.svg").write_text(
        "\n".join(_chart([each for each in outcomes if each.group.against_others])) + "\n"
    )
