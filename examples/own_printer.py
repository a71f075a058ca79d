"""A printer: plain C that runs each launch's threads in turn, for float32 kernels whose threads never communicate.

loopwright export tuned --to examples/own_printer.py:plain_c --out kernels
"""

import math

import loopwright as lw
from loopwright import printing as ir

OPERATIONS = {
    "add": "{} + {}", "subtract": "{} - {}", "multiply": "{} * {}", "divide": "{} / {}", "negative": "-{}",
    "divide_by_invariant": "{} / {}", "rounded": "{}", "sqrt": "sqrtf({})", "exp": "expf({})", "absolute": "fabsf({})",
    "fma": "fmaf({}, {}, {})", "where": "{} ? {} : {}", "equal": "{} == {}", "less": "{} < {}", "greater": "{} > {}",
    "maximum": "{0} > {1} || {0} != {0} ? {0} : {1}", "minimum": "{0} < {1} || {0} != {0} ? {0} : {1}",
}  # fmt: skip


def plain_c(request):
    """Print one C function, which takes the inputs, the outputs and then the workspace."""
    program, name, printer = ir.lower(request.schedule), ir.identifier(request.name), Printer()
    if program.tables:
        raise lw.Error("plain_c cannot print constant arrays")
    parameters = ", ".join(f"float *{printer.buffer(buffer)}" for buffer in program.interface.buffers)
    lines = [f"// {request.provenance!a}", "#include <math.h>", f"void {name}_kernel({parameters}) {{"]
    for function in program.functions:
        if function.shared_bytes or function.cluster_blocks > 1:
            raise lw.Error("plain_c cannot print shared memory or clusters")
        lines.append(f"for (long block = 0; block < {function.blocks}; ++block)")
        lines.append(f"for (long warp = 0; warp < {function.threads // 32}; ++warp)")
        lines += ["for (long lane = 0; lane < 32; ++lane) {", *printer.statements(function.body), "}"]
    return {f"{name}.c": "\n".join([*lines, "}", ""])}


class Printer:
    def __init__(self):
        self.names = {}

    def name(self, thing, label):
        """Return a unique C identifier for `thing`. Its label comes from the user, and may be any text."""
        return self.names.setdefault(thing, f"{ir.identifier(label)}_{len(self.names)}")

    def buffer(self, buffer):
        if buffer.dtype.name != "float32":
            raise lw.Error(f"plain_c cannot print {buffer.dtype}")
        return self.name(buffer, buffer.label)

    def atom(self, atom):
        if isinstance(atom, ir.Var):
            return atom.name if atom.scope == ir.HARDWARE else self.name(atom, atom.name)
        return f"(({self.index(atom.operand)}) {'/' if isinstance(atom, ir.Div) else '%'} {atom.divisor})"

    def index(self, index):
        return index.format(self.atom)

    def condition(self, guards):
        return " && ".join(f"{self.index(guard.value)} < {guard.limit}" for guard in guards) or "1"

    def value(self, value):
        if value.dtype.name not in ("float32", "bool"):
            raise lw.Error(f"plain_c cannot print {value.dtype}")
        match value:
            case ir.Local(number=number):
                return f"t{number}"
            case ir.Const(value=number):
                return (
                    f"({float(number)!r}f)"
                    if math.isfinite(number)
                    else f"({number})".upper().replace("INF", "INFINITY")
                )
            case ir.Access(buffer=buffer, address=address, guards=guards):
                return f"({self.condition(guards)} ? {self.buffer(buffer)}[{self.index(address)}] : 0)"
            case ir.Op(name=name, operands=operands) if name in OPERATIONS:
                return OPERATIONS[name].format(*map(self.value, operands))
        raise lw.Error(f"plain_c cannot print {value.name if isinstance(value, ir.Op) else type(value).__name__}")

    def statements(self, body):
        for each in body:
            match each:
                case ir.Let():
                    yield f"float {self.value(each.local)} = {self.value(each.value)};"
                case ir.LetIndex():
                    yield f"long {self.atom(each.var)} = {self.index(each.value)};"
                case ir.Declare():
                    yield f"float {self.buffer(each.buffer)}[{each.buffer.size}] = {{0}};"
                case ir.Store():
                    yield f"{self.buffer(each.buffer)}[{self.index(each.address)}] = {self.value(each.value)};"
                case ir.Copy():
                    for n in range(each.width):
                        read = f"{self.buffer(each.source)}[{self.index(each.source_address)} + {n}]"
                        yield f"{self.buffer(each.target)}[{self.index(each.target_address)} + {n}] = {read};"
                case ir.For():
                    name = self.atom(each.var)
                    yield f"for (long {name} = 0; {name} < {each.var.extent}; ++{name}) {{"
                    yield from (*self.statements(each.body), "}")
                case ir.If():
                    yield from (f"if ({self.condition(each.guards)}) {{", *self.statements(each.body), "} else {")
                    yield from (*self.statements(each.otherwise), "}")
                case _:
                    raise lw.Error(f"plain_c cannot print {type(each).__name__}")
