"""Lets docstrings share the descriptions of their parameters."""

import textwrap
from collections.abc import Callable
from typing import TypeVar

Documented = TypeVar("Documented")


def describing(descriptions: dict[str, str]) -> Callable[[Documented], Documented]:
    """A decorator. It fills in each line of a docstring that holds only the name of a description, in braces."""

    def filled(line: str) -> str:
        name = line.strip()
        if not (name.startswith("{") and name.endswith("}")):
            return line
        return textwrap.indent(descriptions[name[1:-1]], line[: line.index("{")])

    def document(public: Documented) -> Documented:
        public.__doc__ = public.__doc__ and "\n".join(map(filled, public.__doc__.split("\n")))
        return public

    return document
