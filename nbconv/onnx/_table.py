"""The table from ONNX's operators to our functions. A function's signature says what it can take.

Its positional parameters are the operator's inputs, and attributes are passed by their names. So an attribute that
became an input in a later opset needs only one parameter. Two more may be asked for: `opset`, and `output_count`.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, Literal, TypeAlias, TypeVar, get_args, get_origin

import numpy as np

from nbconv.core.program import Array

# An input whose values must not depend on the data, as a shape does not. It is passed as a list or a number.
Known: TypeAlias = Annotated[Any, "known"]
Flag: TypeAlias = Literal[0, 1]
_Refusal: TypeAlias = Callable[[dict[str, Any]], str | None]  # names attributes that cannot go together
_Function = TypeVar("_Function", bound=Callable[..., Any])


class Translation:
    def __init__(self, function: Callable[..., Any], most_outputs: float, refusal: _Refusal | None) -> None:
        self._function, self._most_outputs, self._refusal = function, most_outputs, refusal
        self._parameters = inspect.signature(function).parameters
        self._inputs = [each for each in self._parameters.values() if each.kind != each.KEYWORD_ONLY]
        self.known = {number for number, each in enumerate(self._inputs) if each.annotation is Known}

    def lacks(self, attributes: dict[str, Any], output_count: int) -> Iterator[str]:
        for name, value in attributes.items():
            if name not in self._parameters:
                yield f"the attribute {name}"
            elif get_origin(allowed := self._parameters[name].annotation) is Literal and value not in get_args(allowed):
                yield f"{name}={value!r}"
        if output_count > self._most_outputs:
            yield f"{output_count} outputs"
        if reason := self._refusal and self._refusal(attributes):
            yield reason

    def __call__(self, inputs: Sequence[Array], attributes: dict[str, Any], **context: int) -> Sequence[Array]:
        """An input that is left out is None."""
        given = [np.asarray(x).tolist() if number in self.known else x for number, x in enumerate(inputs)]
        wanted = {name: value for name, value in context.items() if name in self._parameters}
        results = self._function(*given, **attributes, **wanted)
        return results if isinstance(results, tuple | list) else [results]


TABLE: dict[str, Translation] = {}


def translates(
    operator: str, most_outputs: float = 1, refusal: _Refusal | None = None
) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        TABLE[operator] = Translation(function, most_outputs, refusal)
        return function

    return register
