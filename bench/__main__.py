"""Race nbconv against its peers. A ratio is the fastest peer's time over ours."""

import argparse
import statistics
import sys
import time
import timeit
from typing import NamedTuple

import numpy as np

from bench import budgets, first_result, report
from bench.groups import GROUPS
from bench.limits import Limits
from bench.peers import THREADS
from bench.races import Group

PAUSE_SECONDS = 0.05
CALLS_IN_A_ROW = 3
SHORTEST_SECONDS = 0.03  # quick calls are repeated for at least this long
BUDGETS = {"first-result": first_result.measure, "budgets": budgets.measure}
NAMES = [*GROUPS, *BUDGETS]
OTHER_LAYOUT = {"channels_first": "last", "channels_last": "first"}


class Result(NamedTuple):
    seconds: float
    ratio: float
    peer: str
    target: float  # of its row alone, or 0


class Outcome(NamedTuple):
    name: str
    group: Group
    rows: list[tuple[str, list[Result]]]

    @property
    def ratios(self):
        return [result.ratio for _, results in self.rows for result in results]

    @property
    def mean(self):
        return statistics.geometric_mean(self.ratios)

    @property
    def worst(self):
        return min(self.ratios)

    @property
    def met(self):
        rows_are_met = all(result.ratio >= result.target for _, results in self.rows for result in results)
        return rows_are_met and self.mean >= self.group.mean_target and self.worst >= self.group.worst_target


def agree(got, want):
    known = ~np.isnan(want)
    if not np.array_equal(known, ~np.isnan(got)):
        return False
    return np.linalg.norm((got - want)[known]) <= 1e-4 * np.linalg.norm(want[known]) and known.any()


def warm_up_and_compare(race):
    everyone = race.peers | race.ours
    (first, wanted), *others = ((name, each.result(each.call())) for name, each in everyone.items())
    for name, arrays in others if race.comparable else ():
        for got, want in zip(arrays, wanted, strict=True):
            if not agree(got, want):
                sys.exit(f"{race.name}: {name} disagrees with {first}")


def wait_until_idle():
    """Each library's threads spin for a while after a call, and would slow the next one down."""
    for _ in range(20):
        start = time.process_time()
        time.sleep(PAUSE_SECONDS)
        if time.process_time() - start < PAUSE_SECONDS / 2:
            return


def best_time(contender):
    wait_until_idle()
    timer, times = timeit.Timer(contender.call), []
    while len(times) < CALLS_IN_A_ROW or sum(times) < SHORTEST_SECONDS:
        times.append(timer.timeit(1))
    return min(times)


def run_race(race, rounds):
    warm_up_and_compare(race)
    everyone = race.peers | race.ours
    table = np.array([[best_time(contender) for contender in everyone.values()] for _ in range(rounds)])
    times = dict(zip(everyone, table.T, strict=True))
    for layout in race.ours:
        allowed = [name for name in race.peers if not (race.same_layout and name.endswith(OTHER_LAYOUT[layout]))]
        peer = min(allowed, key=lambda name: np.median(times[name]))
        # A shared machine changes pace from second to second, so compare within each round.
        yield Result(float(np.median(times[layout])), float(np.median(times[peer] / times[layout])), peer, race.target)


def run_group(name, rounds, limits):
    outcome = Outcome(name, GROUPS[name], [])
    first, *others = (column.lower() for column in outcome.group.columns)
    print(f"\n{name:48}{first + ': time, ratio, share of limit, peer':50}{''.join(others)}".rstrip())
    for race in outcome.group.races():
        results, least = list(run_race(race, rounds)), limits.seconds(*race.work)
        outcome.rows.append((race.name, results))
        cells = (f"{r.seconds * 1e3:8.3f} ms {r.ratio:6.2f}x {least / r.seconds:5.0%} {r.peer:24}" for r in results)
        print(f"  {race.name:46}{''.join(cells)}".rstrip(), flush=True)
    if not outcome.rows:
        return outcome
    print(
        f"  geometric mean {outcome.mean:.2f}x (target {outcome.group.mean_target:.3g}x), "
        f"worst {outcome.worst:.2f}x (target {outcome.group.worst_target:.3g}x): {'met' if outcome.met else 'MISSED'}"
    )
    return outcome


def main():
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="group", help=f"any of {', '.join(NAMES)}; by default, all")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--publish", action="store_true", help="write the results into docs/")
    arguments = parser.parse_args()
    if unknown := set(arguments.groups) - set(NAMES):
        parser.error(f"no group named {', '.join(sorted(unknown))}")
    if arguments.publish and arguments.groups:
        parser.error("--publish rewrites every figure, so it runs every group")
    limits = Limits.measure()
    method = (
        f"{THREADS} threads; medians over {arguments.rounds} interleaved rounds. Limits: "
        f"{limits.multiplications / 1e9:.0f} G float32 multiply-adds and {limits.bandwidth / 1e9:.0f} GB a second."
    )
    print(method)
    names, measured = arguments.groups or NAMES, []
    outcomes = [run_group(name, arguments.rounds, limits) for name in names if name in GROUPS]
    for name in filter(names.__contains__, BUDGETS):
        print(f"\n{name}")
        for budget in BUDGETS[name]():
            measured.append(budget)
            verdict = "met" if budget.met else "MISSED"
            print(
                f"  {budget.name:60}{budget.measured:7.3g} {budget.unit} (limit {budget.limit}): {verdict}", flush=True
            )
    if arguments.publish:
        report.publish([outcome for outcome in outcomes if outcome.rows], measured, method)


if __name__ == "__main__":
    main()
