"""The meaning of each known instruction, as C. An opcode must match a pattern whole, with all of its modifiers."""

import re
from functools import cache

from ptx import Unsupported, size_of

INT, BITS, REAL = "[su](?:16|32|64)", "b(?:16|32|64)", "f32|f64"
ANY = "[bsu](?:8|16|32|64)|f32|f64"
_SHARED = "shared(?:::cta)?"
_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "and": "&", "or": "|", "xor": "^"}
_SIGNS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_SIGNS |= {"lo": "<", "ls": "<=", "hi": ">", "hs": ">=", "min": "<", "max": ">"}
_ROUNDINGS = {"rz": "FE_TOWARDZERO", "rm": "FE_DOWNWARD", "rp": "FE_UPWARD"}
_TO_WHOLE = {"rni": "nearbyint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_RULES = []


def rule(pattern):
    """The function is given the emitter, the pattern's groups and the operands, and returns C statements."""

    def register(function):
        _RULES.append((re.compile(pattern), function))
        return function

    return register


@cache
def _rule_for(opcode):
    for pattern, function in _RULES:
        if match := pattern.fullmatch(opcode):
            return function, match.groups()
    raise Unsupported("an unknown instruction")


def translated(c, statement):
    function, groups = _rule_for(statement.opcode)
    try:
        return function(c, *groups, *statement.operands)
    except (TypeError, ValueError) as error:
        raise Unsupported("unexpected operands") from error


def class_of(opcode):
    """For counting. Moves are left out of the totals, since the assembler removes most of them."""
    name, *modifiers = opcode.replace("::", ".").split(".")
    if name in ("mov", "cvta", "label") or "param" in modifiers:
        return "MOVE"
    if name == "ldmatrix" or (name in ("ld", "st", "atom", "red") and "shared" in modifiers):
        return "SHARED_ACCESS"
    if name in ("ld", "st", "atom", "red") or (name == "cp" and "global" in modifiers):
        return "OTHER" if "local" in modifiers else "GLOBAL_ACCESS"
    if name in ("bra", "ret", "exit", "call", "bar", "barrier", "shfl", "vote", "cp", "membar", "fence"):
        return "OTHER"
    if {"f16", "f32", "f64"} & set(modifiers):
        return {"fma": "FMA", "mad": "FMA", "mma": "TENSOR"}.get(name, "FLOAT")
    return "INTEGER"


def _width(type_):
    return 8 * size_of(type_)


def _doubled(type_):
    return f"{type_[0]}{2 * _width(type_)}"


def _listed(operand):
    return operand if isinstance(operand, list) else [operand]


def expression(pattern, types, template):
    """`types` has the result's and then the operands'. In it, T is the type in the pattern's last group."""

    @rule(pattern)
    def emit(c, *arguments):
        count = re.compile(pattern).groups
        groups, (target, *sources) = arguments[:count], arguments[count:]
        result, *kinds = types.replace("T", groups[-1]).split()
        values = [c.read(source, kind) for source, kind in zip(sources, kinds, strict=True)]
        fields = {"sign": _SIGNS.get(groups[0]), "T": groups[-1]}
        if groups[-1] != "pred":
            fields |= {"width": _width(groups[-1]), "wide": _doubled(groups[-1])}
        return c.write(target, result, template.format(*values, **fields))


expression(rf"(add|sub)\.({INT})", "T T T", "{0} {sign} {1}")
expression(rf"(and|or|xor)\.({BITS}|pred)", "T T T", "{0} {sign} {1}")
expression(rf"(div|rem)\.({INT})", "T T T", "{1} ? ({wide}){0} {sign} {1} : -1")
expression(rf"(min|max)\.({INT})", "T T T", "{0} {sign} {1} ? {0} : {1}")
expression(rf"mul\.lo\.({INT})", "T T T", "{0} * {1}")
expression(rf"mul\.hi\.({INT})", "T T T", "({wide}){0} * {1} >> {width}")
expression(rf"mad\.lo\.({INT})", "T T T T", "{0} * {1} + {2}")
expression(rf"mad\.hi\.({INT})", "T T T T", "(({wide}){0} * {1} >> {width}) + {2}")
expression(r"neg\.(s16|s32|s64)", "T T", "-{0}")
expression(r"abs\.(s16|s32|s64)", "T T", "{0} < 0 ? -{0} : {0}")
expression(rf"not\.({BITS})", "T T", "~{0}")
expression(r"not\.(pred)", "T T", "!{0}")
expression(rf"shl\.({BITS})", "T T u32", "{1} < {width} ? {0} << {1} : 0")
expression(r"shr\.([bu](?:16|32|64))", "T T u32", "{1} < {width} ? {0} >> {1} : 0")
expression(r"shr\.(s16|s32|s64)", "T T u32", "{0} >> ({1} < {width} ? {1} : {width} - 1)")
expression(r"shf\.l\.wrap\.(b32)", "T T T u32", "((u64){1} << 32 | {0}) << ({2} & 31) >> 32")
expression(r"shf\.r\.wrap\.(b32)", "T T T u32", "((u64){1} << 32 | {0}) >> ({2} & 31)")
expression(r"shf\.l\.clamp\.(b32)", "T T T u32", "((u64){1} << 32 | {0}) << ({2} < 32 ? {2} : 32) >> 32")
expression(r"shf\.r\.clamp\.(b32)", "T T T u32", "((u64){1} << 32 | {0}) >> ({2} < 32 ? {2} : 32)")
expression(r"popc\.(b32|b64)", "u32 T", "__builtin_popcountll({0})")
expression(r"clz\.(b32|b64)", "u32 T", "{0} ? __builtin_clzll({0}) - 64 + {width} : {width}")
expression(r"bfind\.(u32|u64)", "u32 T", "{0} ? 63 - __builtin_clzll({0}) : -1")
expression(r"bfind\.shiftamt\.(u32|u64)", "u32 T", "{0} ? __builtin_clzll({0}) - 64 + {width} : -1")
expression(r"brev\.(b32|b64)", "T T", "reversed({0}, {width})")
expression(r"bfe\.(u32|u64)", "T T u32 u32", "extracted({0}, {1}, {2}, {width}, false)")
expression(r"bfe\.(s32|s64)", "T T u32 u32", "extracted({0}, {1}, {2}, {width}, true)")
expression(r"bfi\.(b32|b64)", "T T T u32 u32", "inserted({0}, {1}, {2}, {3})")
expression(r"prmt\.(b32)", "T T T T", "permuted({0}, {1}, {2})")
expression(r"lop3\.(b32)", "T T T T T", "looked_up({0}, {1}, {2}, {3})")
expression(rf"selp\.({ANY})", "T T T pred", "{2} ? {0} : {1}")
expression(r"copysign\.(f32)", "T T T", "copysignf({1}, {0})")
expression(r"copysign\.(f64)", "T T T", "copysign({1}, {0})")
expression(rf"testp\.finite\.({REAL})", "pred T", "isfinite({0})")
expression(rf"testp\.infinite\.({REAL})", "pred T", "isinf({0})")
expression(r"rcp\.approx\.ftz\.(f64)", "T T", "upper_word(flushed_f64(1 / flushed_f64(upper_word({0}))))")
expression(r"rsqrt\.approx\.ftz\.(f64)", "T T", "upper_word(1 / sqrt(flushed_f64(upper_word({0}))))")
expression(r"cvt\.rn\.f16\.(f32|f64)", "b16 T", "bits_f16({0})")
expression(r"cvt\.(f32|f64)\.f16", "T b16", "as_f16({0})")
expression(r"cvt\.rn\.f16x2\.(f32)", "b32 T T", "(u32)bits_f16({0}) << 16 | bits_f16({1})")
expression(r"cvt\.rn\.bf16\.(f32)", "b16 T", "to_bf16({0})")
expression(r"cvt\.(f32)\.bf16", "T b16", "as_f32((u32){0} << 16)")
expression(r"cvt\.rna\.tf32\.(f32)", "b32 T", "to_tf32({0})")


@rule(r"(?:mul|mad)\.wide\.([su](?:16|32))")
def _multiply_wide(c, type_, target, first, second, addend="0"):
    wide = _doubled(type_)
    return c.write(target, wide, f"({wide}){c.read(first, type_)} * {c.read(second, type_)} + {c.read(addend, wide)}")


@rule(r"(add|sub)(c?)(\.cc)?\.[su](32|64)")
def _add_with_carry(c, name, uses_carry, sets_carry, width, target, first, second):
    type_, sign = f"u{width}", _SIGNS[name]
    total = f"(u128){c.read(first, type_)} {sign} {c.read(second, type_)} {sign} {'carry' if uses_carry else 0}"
    return _with_carry(c, target, width, total, sets_carry)


@rule(r"mad(c?)\.(lo|hi)(\.cc)?\.u(32|64)")
def _multiply_with_carry(c, uses_carry, half, sets_carry, width, target, first, second, addend):
    type_ = f"u{width}"
    product = f"({type_})((u128){c.read(first, type_)} * {c.read(second, type_)} >> {width if half == 'hi' else 0})"
    total = f"(u128){product} + {c.read(addend, type_)} + {'carry' if uses_carry else 0}"
    return _with_carry(c, target, width, total, sets_carry)


def _with_carry(c, target, width, total, sets_carry):
    carry = f"carry = total >> {width} & 1;" if sets_carry else ""
    return f"u128 total = {total}; {carry} {c.write(target, f'u{width}', 'total')}"


# The approximate instructions are more exact here than on a GPU.
_REAL_FORMULAS = {
    **{name: f"x {_SIGNS[name]} y" for name in ("add", "sub", "mul", "div")},
    **{name: f"{name}(x)" for name in ("sqrt", "sin", "cos", "tanh")},
    "fma": "FMA(x, y, z)",
    "mad": "FMA(x, y, z)",
    "min": "real_min(x, y)",
    "max": "real_max(x, y)",
    "rcp": "1 / x",
    "rsqrt": "1 / sqrt(x)",
    "ex2": "exp2(x)",
    "lg2": "log2(x)",
    "neg": "-x",
    "abs": "fabs(x)",
}


def _real(c, target, result, source, formula, operands, rounding, flushes, saturates):
    values = [c.read(operand, source) for operand in operands]
    x, y, z = [f"flushed_f32({value})" if flushes and source == "f32" else value for value in values] + ["0"] * (
        3 - len(values)
    )
    if rounding in _ROUNDINGS:
        value = f"ROUNDED({_ROUNDINGS[rounding]}, {result}, {c.type_name(source)}, {formula}, {x}, {y}, {z})"
    else:
        value = re.sub(r"\b[xyz]\b", lambda match: {"x": x, "y": y, "z": z}[match[0]], formula)
    value = f"flushed_f32({value})" if flushes and result == "f32" else value
    return c.write(target, result, f"saturated({value})" if saturates else value)


@rule(rf"({'|'.join(_REAL_FORMULAS)})(?:\.(r[nzmp]|approx|full))?(\.ftz)?(\.sat)?\.({REAL})")
def _real_arithmetic(c, name, rounding, flushes, saturates, type_, target, *operands):
    formula = _REAL_FORMULAS[name].replace("FMA", "fmaf" if type_ == "f32" else "fma")
    if len(operands) != len(re.findall(r"\b[xyz]\b", formula)):
        raise Unsupported("unexpected operands")
    return _real(c, target, type_, type_, formula, operands, rounding, flushes, saturates)


@rule(rf"(min|max)\.NaN\.({REAL})")
def _extreme_or_nan(c, name, type_, target, first, second):
    x, y = c.read(first, type_), c.read(second, type_)
    return c.write(target, type_, f"isunordered({x}, {y}) ? NAN : real_{name}({x}, {y})")


@rule(rf"cvt(?:\.(r[nzmp]i?))?(\.ftz)?(\.sat)?\.({REAL})\.([su](?:8|16|32|64)|{REAL})")
def _to_real(c, rounding, flushes, saturates, result, source, target, operand):
    formula = f"{_TO_WHOLE[rounding]}(x)" if rounding in _TO_WHOLE else f"({result})x"
    return _real(c, target, result, source, formula, [operand], rounding, flushes, saturates)


def _limits(type_):
    most = f"low_bits({_width(type_) - (type_[0] == 's')})"
    return f"{f'~(s128){most}' if type_[0] == 's' else 0}, {most}"


@rule(rf"cvt\.(r[nzmp]i)(\.ftz)?(?:\.sat)?\.([su](?:8|16|32|64))\.({REAL})")
def _to_integer(c, rounding, flushes, result, source, target, operand):
    value = f"flushed_f32({c.read(operand, source)})" if flushes else c.read(operand, source)
    if_nan = f"1ull << {_width(result) - 1}" if source == "f64" or _width(result) == 64 else 0
    return c.write(target, result, f"clamped({_TO_WHOLE[rounding]}({value}), {_limits(result)}, {if_nan})")


@rule(r"cvt\.([su](?:8|16|32|64))\.([su](?:8|16|32|64))")
def _between_integers(c, result, source, target, operand):
    return c.write(target, result, c.read(operand, source))


@rule(rf"setp\.(eq|ne|l[teos]|g[te]|h[is]|num|nan)(u?)(?:\.(and|or|xor))?(\.ftz)?\.({ANY})")
def _compare(c, name, unordered, joiner, flushes, type_, targets, first, second, other=None):
    x, y = (f"flushed_f32({c.read(part, type_)})" if flushes else c.read(part, type_) for part in (first, second))
    if name in ("num", "nan"):
        test = f"{'!' * (name == 'num')}isunordered({x}, {y})"
    elif type_[0] == "f":
        test = f"isunordered({x}, {y}) ? {int(bool(unordered))} : {x} {_SIGNS[name]} {y}"
    else:
        test = f"{x} {_SIGNS[name]} {y}"
    joined = f"{_SIGNS[joiner]} other" if joiner else ""
    outcomes = zip(targets.split("|"), ("test", "!test"), strict=False)
    writes = " ".join(c.write(target, "pred", f"{outcome} {joined}") for target, outcome in outcomes)
    return f"bool test = {test}, other = {c.read(other or '0', 'pred')}; {writes}"


@rule(rf"mov\.({ANY}|pred)")
def _move(c, type_, target, source):
    if not isinstance(target, list) and not isinstance(source, list):
        return c.write(target, type_, c.read(source, type_))
    parts = source if isinstance(source, list) else target
    width = _width(type_) // len(parts)
    if parts is source:
        packed = " | ".join(f"(u64){c.read(part, f'b{width}')} << {i * width}" for i, part in enumerate(parts))
        return c.write(target, type_, packed)
    writes = " ".join(c.write(part, f"b{width}", f"whole >> {i * width}") for i, part in enumerate(parts))
    return f"u64 whole = {c.read(source, type_)}; {writes}"


@rule(rf"cvta(\.to)?\.(global|const|local|{_SHARED})\.u64")
def _convert_address(c, from_generic, space, target, source):
    window = "0" if space in ("global", "const") else f"WINDOW({space.partition(':')[0].upper()})"
    return c.write(target, "u64", f"{c.read(source, 'u64')} {'-' if from_generic else '+'} {window}")


_ORDER = r"(?:\.weak|(\.volatile|\.(?:relaxed|acquire|release)\.(?:cta|gpu|sys)))?"
_SPACE = rf"(?:\.(global|const|local|param|{_SHARED}))?"
_HINTS = r"(?:\.(?:c[agsv]|lu|nc|w[bt]|L[12]::evict_\w+|L1::no_allocate|L2::\d+B))*"
_ELEMENTS = rf"(?:\.v([24]))?\.({ANY})"


def _elements(operand, count, type_):
    """Each element's operand and place."""
    pairs = zip(_listed(operand), range(int(count or 1)), strict=True)
    return [(part, f"bytes + {place * size_of(type_)}") for part, place in pairs]


@rule(f"ld{_ORDER}{_SPACE}{_HINTS}{_ELEMENTS}")
def _load(c, is_ordered, space, count, type_, targets, address):
    elements = _elements(targets, count, type_)
    access = c.access(space, "READ | ATOMIC" if is_ordered else "READ", address, len(elements) * size_of(type_))
    loads = (c.write(target, type_, f"LOAD({c.type_name(type_)}, {place})") for target, place in elements)
    return f"const u8 *bytes = {access}; {' '.join(loads)}"


@rule(f"st{_ORDER}{_SPACE}{_HINTS}{_ELEMENTS}")
def _store(c, is_ordered, space, count, type_, address, sources):
    elements = _elements(sources, count, type_)
    access = c.access(space, "WRITE | ATOMIC" if is_ordered else "WRITE", address, len(elements) * size_of(type_))
    stores = (f"STORE({c.type_name(type_)}, {place}, {c.read(source, type_)});" for source, place in elements)
    return f"u8 *bytes = {access}; {' '.join(stores)}"


_UPDATES = {
    **{name: f"old {_SIGNS[name]} {{0}}" for name in ("add", "and", "or", "xor")},
    **{name: f"old {_SIGNS[name]} {{0}} ? old : {{0}}" for name in ("min", "max")},
    "exch": "{0}",
    "cas": "old == {0} ? {1} : old",
    "inc": "old >= {0} ? 0 : old + 1",
    "dec": "!old || old > {0} ? {0} : old - 1",
}
_SCOPE = r"(?:\.(?:relaxed|acquire|release|acq_rel))?(?:\.(?:cta|gpu|sys))?"


@rule(rf"(atom|red){_SCOPE}(?:\.(global|{_SHARED}))?{_SCOPE}\.({'|'.join(_UPDATES)})\.({ANY})")
def _atomic(c, name, space, update, type_, *operands):
    target, address, *sources = operands if name == "atom" else ("_", *operands)
    access, kind = c.access(space, "WRITE | ATOMIC", address, size_of(type_)), c.type_name(type_)
    new = _UPDATES[update].format(*(c.read(source, type_) for source in sources))
    old = c.write(target, type_, "old")
    return f"u8 *bytes = {access}; {kind} old = LOAD({kind}, bytes); STORE({kind}, bytes, {new}); {old}"


@rule(rf"cp\.async\.c[ag]\.{_SHARED}\.global(?:\.L2::\d+B)?")
def _copy_async(c, target, source, size, source_size=None):
    if source_size is None:
        length = size
    elif c.is_predicate(source_size):  # It says whether to ignore the source.
        length = f"{c.read(source_size, 'pred')} ? 0 : {size}"
    else:
        length = c.read(source_size, "u32")
    return f"sg_copy_async({c.address(target)}, {c.address(source)}, {int(size)}, {length}, {c.site});"


rule(r"cp\.async\.commit_group")(lambda c: "sg_commit_copies();")
rule(r"cp\.async\.wait_group")(lambda c, left: f"sg_wait_for_copies({int(left)});")
rule(r"cp\.async\.wait_all")(lambda c: "sg_commit_copies(); sg_wait_for_copies(0);")
rule(r"membar\.(?:cta|gl|sys)|fence\.(?:sc|acq_rel)\.(?:cta|gpu|sys)")(lambda c: "")
rule(r"prefetch(?:\.global)?\.L[12]")(lambda c, address: "")
rule(r"label")(lambda c, name: "")
rule(r"bra(?:\.uni)?")(lambda c, name: f"goto {c.label(name)};")
rule(r"ret(?:\.uni)?")(lambda c: "return;")
rule(r"exit")(lambda c: "sg_exit();")
rule(r"trap")(lambda c: f'sg_trap("trap", {c.site});')


@rule(r"call(?:\.uni)?")
def _call(c, *operands):
    results, name, arguments = (
        ([[]] if isinstance(operands[0], str) else [])
        + list(operands)
        + ([[]] if isinstance(operands[-1], str) else [])
    )
    return c.call(name, results + arguments)


@rule(r"(?:bar|barrier)(?:\.cta)?\.sync(?:\.aligned)?")
def _barrier(c, number):
    return f"sg_barrier(false, {c.site});"


@rule(r"(?:bar|barrier)(?:\.cta)?\.red\.(popc|and|or)(?:\.aligned)?\.(u32|pred)")
def _voting_barrier(c, name, type_, target, number, vote):
    negation = "!" * (name == "and")
    return c.write(target, type_, f"{negation}sg_barrier({negation}{c.read(vote, 'pred')}, {c.site})")


def _together(c, collective, inputs, mask="-1"):
    deposits = " ".join(f"thread->in[{place}] = {value};" for place, value in enumerate(inputs))
    return f"{deposits} sg_together({collective}, {c.read(mask, 'u32')}, {c.site}); "


def _collected(c, targets, types):
    pairs = enumerate(zip(targets, types, strict=True))
    return " ".join(c.write(target, type_, f"thread->out[{place}]") for place, (target, type_) in pairs)


rule(r"bar\.warp\.sync")(lambda c, mask: _together(c, "sg_sync_warp", [], mask))


@rule(r"shfl\.sync\.(up|down|bfly|idx)\.b32")
def _shuffle(c, kind, targets, value, step, clamp, mask):
    inputs, targets = [c.read(operand, "b32") for operand in (value, step, clamp)], targets.split("|")
    return _together(c, f"sg_shfl_{kind}", inputs, mask) + _collected(c, targets, ["b32", "pred"][: len(targets)])


@rule(r"vote\.sync\.(all|any|uni|ballot)\.(pred|b32)")
def _vote(c, kind, type_, target, vote, mask):
    yes, everyone = "thread->out[0]", "thread->out[0] == thread->out[1]"
    outcome = {"all": everyone, "uni": f"!{yes} || {everyone}"}.get(kind, yes)
    return _together(c, "sg_ballot", [c.read(vote, "pred")], mask) + c.write(target, type_, outcome)


@rule(rf"ldmatrix\.sync\.aligned(?:\.m8n8)?\.x([124])(\.trans)?(?:\.m8n8)?(?:\.({_SHARED}))?\.b16")
def _load_matrices(c, count, is_transposed, space, targets, address):
    row = f"if (thread->laneid < 8 * {count}) memcpy(thread->in, {c.access(space, 'READ', address, 16)}, 16);"
    exchange = _together(c, "sg_ldmatrix_trans" if is_transposed else "sg_ldmatrix", [])
    return row + exchange + _collected(c, _listed(targets), ["b32"] * int(count))


def _matrix_product(opcode, collective, bits, counts):
    @rule(re.escape(f"mma.sync.aligned.{opcode}"))
    def emit(c, targets, *sources):
        if tuple(map(len, sources)) != counts:
            raise Unsupported("unexpected operands")
        inputs = [c.read(operand, bits) for fragment in sources for operand in fragment]
        return _together(c, collective, inputs) + _collected(c, targets, [bits] * counts[2])


_matrix_product("m16n8k8.row.col.f32.tf32.tf32.f32", "sg_mma_tf32", "b32", (4, 2, 4))
_matrix_product("m16n8k16.row.col.f32.f16.f16.f32", "sg_mma_f16", "b32", (4, 2, 4))
_matrix_product("m8n8k4.row.col.f64.f64.f64.f64", "sg_mma_f64", "b64", (1, 1, 2))
