"""Makes Python functions known to Numba, so that kernels can call them."""

import operator
from collections.abc import Callable
from typing import Any, TypeVar

from numba import types
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

Function = TypeVar("Function", bound=Callable[..., Any])


def make_callable(function: Function, signature_for: Callable[[Any], Any], emit_call: Callable[..., Any]) -> Function:
    """Tell Numba how to type a call of this function in a kernel, and how to make it."""

    class Typing(AbstractTemplate):
        key = function

        def generic(self, arguments: Any, keywords: Any) -> Any:
            return signature_for(tuple(map(types.unliteral, arguments)))

    infer_global(function, types.Function(Typing))
    lower_builtin(function, types.VarArg(types.Any))(emit_call)
    return function


def _extreme(builtin: Callable[..., Any], beats: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def signature_for(arguments: Any) -> Any:
        common = cpu_target.typing_context.unify_types(*arguments)
        return common(*[common] * len(arguments))

    def emit_call(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        compare, best = context.get_function(beats, types.boolean(*signature.args[:2])), args[0]
        for value in args[1:]:
            best = builder.select(compare(builder, (value, best)), value, best)
        return best

    return make_callable(lambda *numbers: builtin(*numbers), signature_for, emit_call)


# What these names mean in a kernel. For its own versions, Numba would run a whole compilation each.
BUILTINS = {"min": _extreme(min, operator.lt), "max": _extreme(max, operator.gt), "int": types.int64}
