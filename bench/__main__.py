"""Race nbconv against its peers. A ratio is the fastest peer's time over ours."""

import argparse
import statistics
import sys
import time
import timeit

import numpy as np

from bench.groups import GROUPS
from bench.peers import THREADS

PAUSE_SECONDS = 0.05
CALLS_IN_A_ROW = 4


def check_agreement(race):
    everyone = race.peers | race.ours
    (first, wanted), *others = ((name, each.result(each.call())) for name, each in everyone.items())
    for name, arrays in others if race.comparable else ():
        for got, want in zip(arrays, wanted, strict=True):
            if got.shape != want.shape or not np.linalg.norm(got - want) <= 1e-4 * np.linalg.norm(want):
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
    return min(timeit.repeat(contender.call, number=1, repeat=CALLS_IN_A_ROW))


def run_group(name, rounds):
    group, ratios = GROUPS[name], []
    print(f"\n{name:46}{'channels first: time, ratio, peer':40}channels last")
    for race in group.races():
        check_agreement(race)
        everyone = race.peers | race.ours
        table = np.array([[best_time(contender) for contender in everyone.values()] for _ in range(rounds)])
        times = dict(zip(everyone, table.T, strict=True))
        line = f"  {race.name:44}"
        for layout in race.ours:
            barred = (
                {"channels_first": "torch last", "channels_last": "torch first"}[layout] if race.same_layout else None
            )
            peer = min(race.peers.keys() - {barred}, key=lambda name: np.median(times[name]))
            # A shared machine changes pace from second to second, so compare within each round.
            ratios.append(np.median(times[peer] / times[layout]))
            line += f"{np.median(times[layout]) * 1e3:8.3f} ms {ratios[-1]:6.2f}x {peer:20}"
        print(line.rstrip(), flush=True)
    mean, worst = statistics.geometric_mean(ratios), min(ratios)
    met = mean >= group.mean_target and worst >= group.worst_target
    print(
        f"  geometric mean {mean:.2f}x (target {group.mean_target:.3g}x), "
        f"worst {worst:.2f}x (target {group.worst_target:.3g}x): {'met' if met else 'MISSED'}"
    )
    return met


def main():
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="group", help=f"any of {', '.join(GROUPS)}; by default, all")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    if unknown := set(arguments.groups) - set(GROUPS):
        parser.error(f"no group named {', '.join(sorted(unknown))}")
    print(
        f"{THREADS} threads; medians over {arguments.rounds} interleaved rounds of the best of {CALLS_IN_A_ROW} calls"
    )
    missed = [name for name in arguments.groups or GROUPS if not run_group(name, arguments.rounds)]
    return f"\nMissed: {', '.join(missed)}" if missed else 0


if __name__ == "__main__":
    sys.exit(main())
