"""Parses PTX into variables, functions and statements."""

import math
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

NAME = r"[A-Za-z_$%][\w$]*"
_LINKAGE = r"(?:\.(?:visible|extern|weak|common)\s+)*"
_UNUSED = re.compile(r"//[^\n]*|/\*.*?\*/|^\s*\.(?:version|target|address_size|file|loc)\b[^\n]*", re.S | re.M)
_DEBUG_SECTION = re.compile(r"\.section\s+\.debug\w+\s*\{[^}]*\}")
_HEADER = re.compile(
    rf"{_LINKAGE}\.(entry|func)\s*(?:\(([^)]*)\))?\s*({NAME})\s*(?:\(([^)]*)\))?([^{{;]*)([{{;])", re.S
)
_ITEM = re.compile(rf"([{{}}])|({NAME})\s*:(?!:)|([^;]*);")
_DECLARATION = re.compile(
    rf"({_LINKAGE})\.(reg|param|local|shared|global|const)\b((?:\s*\.\w+(?:\s+\d+)?)+)\s*(.*)", re.S
)
_DECLARATOR = re.compile(rf"\s*({NAME})\s*(?:<(\d+)>)?((?:\[\d*\])*)\s*")
_INSTRUCTION = re.compile(rf"(?:@(!?{NAME})\s+)?([\w.:]+)\s*(.*)", re.S)
_OPERAND = re.compile(r"\{([^}]*)\}|\(([^)]*)\)|(\[[^\]]*\]|[^,]+)")
_SPACE = re.compile(r"\s*")


class Unsupported(Exception):
    """PTX whose meaning is not known here."""


def size_of(type_):
    if not (match := re.fullmatch(r"[bsuf](8|16|32|64)", type_)):
        raise Unsupported(f"the type {type_}")
    return int(match[1]) // 8


@dataclass(eq=False)
class Variable:
    name: str
    space: str
    type: str
    count: int  # of elements, or of numbered registers
    alignment: int
    is_extern: bool
    initial: list[str] | None

    @property
    def size(self):
        return self.count * size_of(self.type)


class Statement(NamedTuple):
    """An instruction, or with the opcode "label" a label. Lists in braces or brackets are lists of operands."""

    site: int
    scope: tuple[int, ...]
    guard: str | None
    opcode: str
    operands: list


@dataclass
class Function:
    name: str
    is_kernel: bool
    results: list[Variable]
    parameters: list[Variable]
    directives: str
    variables: dict[tuple[tuple[int, ...], str], Variable] = field(default_factory=dict)  # by scope and name
    statements: list[Statement] = field(default_factory=list)


class Module(NamedTuple):
    variables: dict[str, Variable]
    functions: dict[str, Function]


def _declared(text):
    if not (match := _DECLARATION.fullmatch(text.strip())):
        raise Unsupported(f"the declaration {text.strip()[:80]!r}")
    linkage, space, qualifiers, rest = match.groups()
    qualifiers = re.sub(r"\.ptr\b.*", "", qualifiers, flags=re.S)  # The rest describes what is pointed to.
    alignment = re.search(r"\.align\s+(\d+)", qualifiers)
    type_ = re.sub(r"\.align\s+\d+|[\s.]", "", qualifiers).replace("f16x2", "b32")
    names, _, initial = rest.partition("=")
    for declarator in names.split(","):
        if not (parts := _DECLARATOR.fullmatch(declarator)):
            raise Unsupported(f"the declaration {text.strip()[:80]!r}")
        count = int(parts[2] or math.prod(int(side or 0) for side in re.findall(r"\[(\d*)\]", parts[3])))
        name = f"{parts[1]}<>" if parts[2] else parts[1]
        aligned = int(alignment[1]) if alignment else 1 if type_ == "pred" else size_of(type_)
        values = re.findall(r"[^{},\s]+", initial) or None
        yield Variable(name, space, type_, count, aligned, "extern" in linkage, values)


def _parameters(text):
    return [variable for part in (text or "").split(",") if part.strip() for variable in _declared(part)]


def _operands(text):
    return [
        match[3] or [part for part in (match[1] or match[2] or "").split(",") if part]
        for match in _OPERAND.finditer(re.sub(r"\s", "", text))
    ]


def _read_body(function, text, position):
    """Returns where the body ends."""
    scope, line, counted, on_line = (position,), 1, 0, Counter()
    while scope:
        position = _SPACE.match(text, position).end()
        line, counted = line + text.count("\n", counted, position), position
        if not (item := _ITEM.match(text, position)):
            raise Unsupported(f"{line}: {function.name} does not end")
        position, (brace, label, statement) = item.end(), item.groups()
        site = 256 * line + on_line[line] % 256
        on_line[line] += 1
        if brace:
            scope = (*scope, position) if brace == "{" else scope[:-1]
        elif label:
            function.statements.append(Statement(site, scope, None, "label", [label]))
        elif _DECLARATION.match(statement):
            function.variables |= {(scope, variable.name): variable for variable in _declared(statement)}
        elif statement and not statement.startswith(".pragma"):
            if not (parts := _INSTRUCTION.fullmatch(statement)):
                raise Unsupported(f"{line}: {statement}")
            function.statements.append(Statement(site, scope, parts[1], parts[2], _operands(parts[3])))
    return position


def parse(text):
    for pattern in (_UNUSED, _DEBUG_SECTION):
        text = pattern.sub(lambda match: "\n" * match[0].count("\n"), text)
    module, position = Module({}, {}), 0
    while (position := _SPACE.match(text, position).end()) < len(text):
        if header := _HEADER.match(text, position):
            kind, results, name, parameters, directives, end = header.groups()
            position = header.end()
            if end == "{":
                if name in module.functions and ".weak" not in header[0]:
                    raise Unsupported(f"two functions named {name}")
                function = Function(name, kind == "entry", _parameters(results), _parameters(parameters), directives)
                position = _read_body(function, text, position)
                module.functions.setdefault(name, function)
        else:
            end = text.find(";", position) + 1 or len(text)
            for variable in _declared(text[position : end - 1]):
                if variable.name not in module.variables or not variable.is_extern:
                    module.variables[variable.name] = variable
            position = end
    return module
