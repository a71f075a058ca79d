"""Lowering a plan to the kernel IR. It makes no choices: it names values, and spells out guards and vectors."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TypeVar, cast

from loopwright.codegen.identifiers import Identifiers
from loopwright.codegen.kernel_ir import (
    Copy,
    Declare,
    For,
    Function,
    If,
    Interface,
    Let,
    LetIndex,
    LetLookup,
    Local,
    Program,
    Statement,
    Store,
    Sync,
)
from loopwright.ir.expr import Const, Expr, Op, substitute, walk
from loopwright.ir.index import ZERO, Guard, Index, Lookup, Var, below
from loopwright.ir.layout import Owner
from loopwright.ir.plan import Access, Ahead, Assign, Barrier, Buffer, Launch, Loop, Memory, Node, Plan, assigns

NodeT = TypeVar("NodeT", bound=Expr)


def lower(plan: Plan) -> Program:
    names = Identifiers(())
    functions = tuple(_function(launch, names.of(launch.stage, "kernel", launch.stage)) for launch in plan.launches)
    used = dict.fromkeys(buffer for launch in plan.launches for buffer in launch.buffers)
    buffers = (*plan.inputs, *plan.outputs, *(buffer for buffer in used if buffer.memory is Memory.WORKSPACE))
    widths = Counter[Buffer]()
    for assign in (assign for launch in plan.launches for assign in assigns(launch.body)):
        for access in (*assign.reads, *assign.targets):
            widths[access.buffer] = max(widths[access.buffer], access.width)
    calls = (
        Interface.Call(f.name, f.blocks, f.threads, f.shared_bytes, tuple(map(buffers.index, f.parameters)))
        for f in functions
    )
    alignments = tuple(max(widths[buffer], 1) * buffer.dtype.bytes for buffer in buffers)
    tables = {buffer: plan.pipeline.tables[buffer.tensor].data for buffer in used if buffer.memory is Memory.TABLE}
    return Program(functions, tables, Interface(buffers, alignments, tuple(calls)))


def _function(launch: Launch, name: str) -> Function:
    shared = [buffer for buffer in launch.buffers if buffer.memory is Memory.SHARED]
    offsets = dict(zip(shared, itertools.accumulate((b.aligned_bytes for b in shared), initial=0), strict=False))
    passed = (Memory.INPUT, Memory.WORKSPACE, Memory.OUTPUT)
    parameters = sorted((b for b in launch.buffers if b.memory in passed), key=lambda b: passed.index(b.memory))
    body = (
        *(LetIndex(var, value) for var, value in launch.thread_loops.items() if var.extent > 1),
        *(Declare(buffer) for buffer in launch.buffers if buffer.memory is Memory.REGISTER),
        *_Lowering().nodes(launch.body, {}),
    )
    written = frozenset(target.buffer for assign in assigns(launch.body) for target in assign.targets)
    return Function(
        name,
        launch.blocks,
        launch.threads,
        launch.min_blocks,
        tuple(parameters),
        written,
        offsets,
        launch.shared_bytes,
        body,
    )


def _guards(guards: Sequence[Guard], values: Mapping[Var, Index]) -> tuple[Guard, ...]:
    """The guards at other values of their variables, less those that then cannot fail."""
    simple = (new for guard in guards for new in below(guard.value.substitute(values), guard.limit))
    return tuple(dict.fromkeys(simple))


def _guarded(guards: tuple[Guard, ...], body: Sequence[Statement]) -> list[Statement]:
    if any(guard.value.low >= guard.limit for guard in guards):
        return []
    return [If(guards, tuple(body))] if guards else list(body)


def _loop(var: Var, unrolled: bool, body: Sequence[Statement]) -> list[Statement]:
    """A guard on the whole body that the loop does not change goes outside, where it is one branch and not many."""
    match body:
        case [If(guards, inner, ())]:
            changing = tuple(guard for guard in guards if var in guard.value.variables)
            fixed = tuple(guard for guard in guards if guard not in changing)
            return _guarded(fixed, [For(var, unrolled, tuple(_guarded(changing, inner)))])
    return [For(var, unrolled, tuple(body))]


def _is_register(node: Expr) -> bool:
    return isinstance(node, Access) and node.buffer.memory is Memory.REGISTER


class _Lowering:
    def __init__(self) -> None:
        self._numbers = itertools.count()

    def nodes(self, nodes: Sequence[Node], iteration: Mapping[Var, Index]) -> list[Statement]:
        statements: list[Statement] = []
        for node in nodes:
            match node:
                case Barrier():
                    statements.append(Sync())
                case Assign():
                    statements += self._assign(node, iteration, None)
                case Ahead():
                    statements += _guarded(_guards(node.guards, iteration), self.nodes(node.body, node.iteration))
                case Loop(vector=True, body=(Assign() as assign,)):
                    statements += self._assign(assign, iteration, node.var)
                case Loop():
                    body = self.nodes(node.body, iteration)
                    is_code = not node.owner.is_parallel and node.var.extent > 1
                    statements += _loop(node.var, node.owner is Owner.REGISTER, body) if is_code else body
        return statements

    def _assign(self, assign: Assign, iteration: Mapping[Var, Index], vector: Var | None) -> list[Statement]:
        """Wide loads, then the statement for each element of the vector, then wide stores."""
        moved = substitute([*assign.targets, *assign.values], iteration)
        targets = [target for target in moved[: len(assign.targets)] if isinstance(target, Access)]
        values = moved[len(assign.targets) :]
        before: list[Statement] = []
        each: list[Statement] = []
        after: list[Statement] = []
        nodes = walk(values)
        # With one target, no register is written before the last read of it, so such reads need no name.
        named: dict[Expr, Expr] = {node: node for node in nodes if len(targets) == 1 and _is_register(node)}
        wide = [node for node in nodes if vector and isinstance(node, Access) and node.width > 1]
        self._name(walk(child for access in wide for child in access.children), named, before)
        for access in wide:
            assert vector is not None
            staging = self._staging(access, vector, before)
            before += self._copies(self._resolved(access, named, before), staging, vector, loads=True)
            named[access] = Access(access.dtype, staging, vector.index, (), 1)
        self._name(nodes, named, each)
        stores: list[Statement] = []
        for target, value in zip(targets, values, strict=True):
            if vector and target.width > 1:
                staging = self._staging(target, vector, before, zeroed=False)
                stores.append(Store(staging, vector.index, named[value]))
                after += self._copies(target, staging, vector, loads=False)
            else:
                stores += _guarded(_guards(target.guards, {}), [Store(target.buffer, target.address, named[value])])
        mask = _guards(assign.mask, iteration)
        # A load outside the mask can be issued early, but the rest is better skipped with the stores.
        early = any(read.buffer.memory.is_global for read in assign.reads)
        each = [*each, *_guarded(mask, stores)] if early else _guarded(mask, [*each, *stores])
        if vector and vector.extent > 1:
            each = _loop(vector, True, each)
        return [*before, *each, *after]

    def _staging(self, access: Access, vector: Var, statements: list[Statement], *, zeroed: bool = True) -> Buffer:
        source = access.buffer
        staging = Buffer(source.tensor, Memory.REGISTER, source.dtype, vector.extent, role=f"v{next(self._numbers)}")
        statements.append(Declare(staging, zeroed and bool(access.guards)))
        return staging

    def _copies(self, access: Access, staging: Buffer, vector: Var, *, loads: bool) -> list[Statement]:
        def copy(element: Index, width: int) -> Copy:
            far, near = (access.buffer, access.address.substitute({vector: element})), (staging, element)
            return Copy(*near, *far, width) if loads else Copy(*far, *near, width)

        statements: list[Statement] = []
        for start in range(0, vector.extent, access.width):
            lane = Var("element", access.width, vector.scope + "\0")
            guards = _guards(access.guards, {vector: lane.index + start})
            whole = [copy(ZERO + start, access.width)]
            if all(lane not in guard.value.variables for guard in guards):
                statements += _guarded(guards, whole)
            else:
                # The tail ends inside a vector. Guards are linear in it, so its two ends speak for the rest.
                ends = (*_guards(guards, {lane: ZERO}), *_guards(guards, {lane: ZERO + (access.width - 1)}))
                single = For(lane, True, tuple(_guarded(guards, [copy(lane.index + start, 1)])))
                statements.append(If(tuple(dict.fromkeys(ends)), tuple(whole), (single,)))
        return statements

    def _name(self, nodes: Sequence[Expr], named: dict[Expr, Expr], statements: list[Statement]) -> None:
        for node in nodes:
            if node in named:
                continue
            if isinstance(node, Const):
                named[node] = node
            elif isinstance(node, Op):
                named[node] = self._let(node.with_children(named), statements)
            else:
                named[node] = self._let(self._resolved(node, named, statements), statements)

    def _let(self, value: Expr, statements: list[Statement]) -> Local:
        local = Local(value.dtype, next(self._numbers))
        statements.append(Let(local, value))
        return local

    def _resolved(self, node: NodeT, named: Mapping[Expr, Expr], statements: list[Statement]) -> NodeT:
        """Give each index that comes from data a variable."""
        variables: dict[Var | Lookup, Index] = {}
        for lookup in dict.fromkeys(lookup for index in node.indices for lookup in index.lookups):
            var = Var(f"at{next(self._numbers)}", lookup.extent, "\0gather")
            statements.append(LetLookup(var, named[lookup.value]))
            variables[lookup] = var.index
        return cast(NodeT, node.with_indices(tuple(index.map(variables.get) for index in node.indices)))
