"""Turns a parsed module into C: registers become variables, and each access goes through the driver's checks."""

import json
import math
import re
import struct
from collections import Counter

import flow
from instructions import class_of, translated
from ptx import NAME, Unsupported, size_of

_SPECIAL = re.compile(r"%((?:n?tid|n?ctaid)\.[xyz]|laneid|warpid|dynamic_smem_size)")
_SYMBOL = re.compile(rf"({NAME})(?:\+(-?\w+))?")
_FATAL_CALLS = {"__assertfail": "an assertion failed"}
_POISON = {"pred": "true", "f32": "NAN", "f64": "NAN"}


def _round_up(number, multiple):
    return -(-number // multiple) * multiple


def _bits_of(literal, type_):
    """A number's bits in a type."""
    if match := re.fullmatch(r"0[fF]([0-9a-fA-F]{8})|0[dD]([0-9a-fA-F]{16})", literal):
        if (8 if match[2] else 4) == size_of(type_):
            return int(match[1] or match[2], 16)
        (number,) = struct.unpack(">d" if match[2] else ">f", bytes.fromhex(match[1] or match[2]))
    elif match := re.fullmatch(r"(-?(?:0[xX][0-9a-fA-F]+|[1-9]\d*|0))U?", literal):
        number = int(match[1], 0)
    elif re.fullmatch(r"-?\d+\.\d*(?:[eE][-+]?\d+)?", literal):
        number = float(literal)
    else:
        raise Unsupported(f"the operand {literal}")
    if type_ in ("f32", "f64"):
        return int.from_bytes(struct.pack("<f" if type_ == "f32" else "<d", number), "little")
    if isinstance(number, float):
        raise Unsupported(f"{literal} as {type_}")
    return number % (1 << 8 * size_of(type_))


def _label(mangled):
    """The last identifier of a mangled name."""
    label, position = mangled, len(prefix[0]) if (prefix := re.match(r"_ZN?", mangled)) else len(mangled)
    while length := re.compile(r"\d+").match(mangled, position):
        position = length.end() + int(length[0])
        label = mangled[length.end() : position]
    return label


class Layout:
    """Places variables one after another."""

    def __init__(self):
        self.offsets, self.size = {}, 0

    def place(self, variable):
        if variable not in self.offsets:
            self.offsets[variable] = _round_up(self.size, variable.alignment)
            self.size = self.offsets[variable] + variable.size
        return self.offsets[variable]


class KernelEmitter:
    """A kernel, with its own copy of each function that it calls."""

    def __init__(self, module, entry, prefix, counts):
        self.module, self.entry, self.prefix, self.counts = module, entry, prefix, counts
        self.shared, self.local, self.parameters = Layout(), Layout(), Layout()
        self.dynamic_alignment, self.shared_unit = 1, 4
        self.mixes, self._code, self._names = [], [], {}
        for parameter in entry.parameters:
            self.parameters.place(parameter)

    def function(self, name):
        """Emits it if need be, and returns its name in C. Callees come first, so that warps finish them first."""
        if name not in self.module.functions:
            raise Unsupported(f"a call of {name}, which is not defined")
        if name not in self._names:
            self._names[name], c_name = None, f"{self.prefix}_function{len(self._names)}"
            self._code.append(FunctionEmitter(self, self.module.functions[name]).code(c_name))
            self._names[name] = c_name
        if self._names[name] is None:
            raise Unsupported(f"recursion in {name}")
        return self._names[name]

    def address_of(self, variable):
        if variable.space in ("global", "const") and variable in (listed := module_variables(self.module)):
            return f"thread->variables[{listed.index(variable)}]"
        if variable.space == "shared" and variable.is_extern:
            self.dynamic_alignment = max(self.dynamic_alignment, variable.alignment)
            return f"SHARED_START + {self.prefix}_shared_bytes"
        if variable.space == "shared":
            return f"SHARED_START + {self.shared.place(variable)}"
        if variable.space == "local":
            return str(self.local.place(variable))
        if variable in self.parameters.offsets:
            return str(self.parameters.offsets[variable])
        raise Unsupported(f"the address of {variable.name}")

    def _block_shape(self, directive):
        found = re.search(rf"\.{directive}\s+([\d,\s]+)", self.entry.directives)
        return [*map(int, found[1].split(",")), 1, 1][:3] if found else None

    def emit(self, has_code):
        """Its definitions, and its entry in the table of kernels."""
        prefix, fields = self.prefix, {}
        try:
            if unknown := re.search(r"\.(?!maxntid|reqntid|minnctapersm|maxnreg)\w+", self.entry.directives):
                raise Unsupported(f"1: the directive {unknown[0]}")
            fields["run"] = self.function(self.entry.name)
        except Unsupported as error:
            fields["refusal"], self._code = json.dumps(str(error)), []
        if not has_code:
            fields, self._code = {}, []
        most, required = self._block_shape("maxntid"), self._block_shape("reqntid")
        fields |= {
            "name": json.dumps(self.entry.name),
            "label": json.dumps(_label(self.entry.name)),
            "parameters": f"{prefix}_parameters",
            "parameter_count": len(self.entry.parameters),
            "parameter_bytes": self.parameters.size,
            "shared_bytes": f"{prefix}_shared_bytes",
            "local_bytes": _round_up(self.local.size, 16),
            "most_threads": min(1024, math.prod(most or required or [1024])),
            "required_block": _braced(required or [0]),
            "shared_unit": self.shared_unit,
            "mix": f"{prefix}_mix",
        }
        parameters = (_braced([offset, variable.size]) for variable, offset in self.parameters.offsets.items())
        mixes = (_braced(f"[{name}] = {count}" for name, count in mix.items()) for mix in self.mixes)
        definitions = [
            f"enum {{ {prefix}_shared_bytes = {_round_up(self.shared.size, self.dynamic_alignment)} }};",
            f"static const Parameter {prefix}_parameters[] = {_braced(parameters)};",
            f"static const u32 {prefix}_mix[][CLASSES] = {_braced(mixes)};",
        ]
        return definitions + self._code, _braced(f".{name} = {value}" for name, value in fields.items())


class FunctionEmitter:
    """What the rules in `instructions` call `c`."""

    def __init__(self, kernel, function):
        self._kernel, self._function = kernel, function
        self._declared = {((), v.name): v for v in (*kernel.module.variables.values(), *function.results)}
        self._declared |= {((), variable.name): variable for variable in function.parameters} | function.variables
        labels = ((s.scope, s.operands[0]) for s in function.statements if s.opcode == "label")
        self._labels = {key: f"label{number}" for number, key in enumerate(labels)}
        self._passed = [] if function.is_kernel else [*function.results, *function.parameters]
        self._names = {(variable, variable.name): f"passed{number}" for number, variable in enumerate(self._passed)}
        self._declarations, self._scope, self.site = [], (), 0

    def _visible(self, table, name):
        scopes = (self._scope[:depth] for depth in range(len(self._scope), -1, -1))
        return next((table[scope, name] for scope in scopes if (scope, name) in table), None)

    def _variable(self, name):
        return self._visible(self._declared, name) or self._visible(self._declared, name.rstrip("0123456789") + "<>")

    def _name(self, variable, name):
        """In C, of a register or of a call's parameter."""
        if (variable, name) not in self._names:
            c_name = self._names[variable, name] = f"{re.sub(r'[^A-Za-z0-9]', '', name)}_{len(self._names)}"
            if variable.space == "param":
                self._declarations.append(f"u8 {c_name}[{variable.size}];")
            else:
                poison = _POISON.get(variable.type, "-1")
                self._declarations.append(f"{self.type_name(variable.type)} {c_name} = {poison};")
        return self._names[variable, name]

    @staticmethod
    def type_name(type_):
        return {"pred": "bool", "f16": "u16"}.get(type_) or type_.replace("b", "u")

    def is_predicate(self, operand):
        return getattr(self._variable(operand.lstrip("!")), "type", None) == "pred"

    def read(self, operand, type_):
        kind = self.type_name(type_)
        if operand.startswith("!"):
            return f"!{self.read(operand[1:], type_)}"
        if special := _SPECIAL.fullmatch(operand):
            return f"({kind})thread->{special[1]}"
        if operand == "WARP_SZ":
            return f"({kind})32"
        if not (symbol := _SYMBOL.fullmatch(operand)):
            bits = _bits_of(operand, "u32" if type_ == "pred" else type_)
            return f"as_{kind}({bits:#x}ull)" if kind[0] == "f" else f"({kind}){bits:#x}ull"
        if not (variable := self._variable(symbol[1])):
            raise Unsupported(f"the operand {operand}")
        if variable.space != "reg":
            return f"({kind})({self._kernel.address_of(variable)} + {symbol[2] or 0})"
        name, declared = self._name(variable, symbol[1]), self.type_name(variable.type)
        if symbol[2]:
            return f"({kind})({name} + {symbol[2]})"
        if declared == kind:
            return name
        bits = f"bits_{declared}({name})" if declared[0] == "f" else name
        return f"as_{kind}({bits})" if kind[0] == "f" else f"({kind}){bits}"

    def write(self, operand, type_, value):
        """As in PTX, a register that is wider than the type is filled with the value's sign, or with zeros."""
        if operand == "_":
            return ""
        variable, kind = self._variable(operand), self.type_name(type_)
        if not variable or variable.space != "reg":
            raise Unsupported(f"the destination {operand}")
        declared, value = self.type_name(variable.type), f"({kind})({value})"
        if declared != kind:
            bits = f"bits_{kind}({value})" if kind[0] == "f" else value
            value = f"as_{declared}({bits})" if declared[0] == "f" else bits
        return f"{self._name(variable, operand)} = {value};"

    def address(self, operand):
        return self.read(operand.strip("[]"), "u64")

    def access(self, space, access, operand, size):
        """A checked pointer to the bytes at an address."""
        space = {None: "generic", "const": "global"}.get(space, space).partition(":")[0]
        symbol = _SYMBOL.fullmatch(operand.strip("[]"))
        variable = symbol and self._variable(symbol[1])
        if variable and variable.space == space == "param":
            offset = int(symbol[2] or "0", 0)
            if not 0 <= offset <= variable.size - size:
                raise Unsupported(f"an access outside {variable.name}")
            if variable in self._kernel.parameters.offsets:
                return f"parameters + {self._kernel.address_of(variable)} + {offset}"
            return f"{self._name(variable, symbol[1])} + {offset}"
        if space == "generic" and variable and variable.space in ("shared", "local"):
            space = variable.space
        if space in ("shared", "generic"):
            self._kernel.shared_unit = min(self._kernel.shared_unit, size)
        return f"sg_access({space.upper()}, {access}, {self.address(operand)}, {size}, {self.site})"

    def label(self, name):
        if not (label := self._visible(self._labels, name)):
            raise Unsupported(f"the label {name}")
        return label

    def call(self, name, operands):
        if name in _FATAL_CALLS:
            return f'sg_trap("{_FATAL_CALLS[name]}", {self.site});'
        variables = [self._variable(operand) for operand in operands]
        if not all(variable and variable.space == "param" for variable in variables):
            raise Unsupported("a call that passes registers")
        return f"{self._kernel.function(name)}({', '.join(['thread', *map(self._name, variables, operands)])});"

    def _label_of(self, statement):
        self._scope = statement.scope
        return self.label(statement.operands[0])

    def _statement(self, statement):
        self._scope, self.site = statement.scope, statement.site
        try:
            guard = f"if ({self.read(statement.guard, 'pred')}) " if statement.guard else ""
            return f"{guard}{{ {translated(self, statement)} }}"
        except Unsupported as error:
            raise Unsupported(f"{statement.site >> 8}: {statement.opcode}: {error}") from None

    def code(self, name):
        blocks, lines, mixes = flow.basic_blocks(self._function.statements), [], self._kernel.mixes
        bodies = [[self._statement(statement) for statement in block] for block in blocks]
        ranks = {}
        if self._kernel.counts:
            graph = flow.successors(blocks, self._label_of)
            for number in flow.in_running_order(graph, graph):
                ranks[number] = len(mixes)
                mixes.append(Counter(class_of(statement.opcode) for statement in blocks[number]))
        for number, (block, body) in enumerate(zip(blocks, bodies, strict=True)):
            lines += [f"{self._label_of(block[0])}:;"] if block[0].opcode == "label" else []
            lines += [f"sg_step({ranks[number]});", *body] if ranks else body
        passed = [f"u8 *passed{number}" for number in range(len(self._passed))]
        parameters = ", ".join(["Thread *thread", *(["const u8 *parameters"] if self._function.is_kernel else passed)])
        return "\n".join([f"static void {name}({parameters}) {{", "bool carry = 0;", *self._declarations, *lines, "}"])


def _braced(items):
    return f"{{{', '.join(map(str, items))}}}"


def module_variables(module):
    return [variable for variable in module.variables.values() if variable.space in ("global", "const")]


def _variable_entry(variable):
    initial = "0"
    if variable.initial:
        size = size_of(variable.type)
        data = b"".join(_bits_of(value, variable.type).to_bytes(size, "little") for value in variable.initial)
        initial = f"(const u8[{variable.size}]){_braced(data)}"
    return _braced([json.dumps(variable.name), variable.size, initial])


def emit(module, mode):
    """In the mode "count", threads report each basic block. In "null", kernels are described but have no code."""
    lines, entries = ['#include "arithmetic.h"'], []
    for number, function in enumerate(module.functions.values()):
        if function.is_kernel:
            definitions, entry = KernelEmitter(module, function, f"kernel{number}", mode == "count").emit(
                has_code=mode != "null"
            )
            lines += definitions
            entries.append(entry)
    lines.append(f"const Kernel kernels[] = {_braced([*entries, '{0}'])};")
    lines.append(f"const Variable variables[] = {_braced([*map(_variable_entry, module_variables(module)), '{0}'])};")
    return "\n".join(lines)
