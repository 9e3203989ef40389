"""What the benchmark is made of."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple


class Contender(NamedTuple):
    """It is timed on `call`, and `result` turns what that returns into channels-first arrays."""

    call: Callable
    result: Callable


class Race(NamedTuple):
    name: str
    work: Sequence[float]  # multiply-adds done directly, and bytes moved
    ours: dict[str, Contender]  # by layout
    peers: dict[str, Contender]
    comparable: bool = True  # whether all compute the same thing
    same_layout: bool = False  # whether PyTorch must use our layout: for work that is bound by memory
    target: float = 0  # of its own, if it has one


class Group(NamedTuple):
    description: str
    races: Callable[[], Iterator[Race]]
    mean_target: float
    worst_target: float
    against_others: bool = True
    columns: Sequence[str] = ("Channels first", "Channels last")  # one for each of a race's `ours`
