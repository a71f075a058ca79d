"""Lowering a plan to the kernel IR. It makes no choices."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence

from loopwright.codegen.assignments import Assignments
from loopwright.codegen.edge_blocks import with_edge_blocks_apart
from loopwright.codegen.guarding import at_values, guarded, looped
from loopwright.codegen.hoisting import hoisted
from loopwright.codegen.identifiers import Identifiers
from loopwright.codegen.interior import interior
from loopwright.codegen.kernel_ir import Declare, Function, If, Interface, LetIndex, Program, Statement, Sync
from loopwright.ir.index import Index, Var
from loopwright.ir.layout import Owner
from loopwright.ir.plan import Ahead, Assign, Barrier, Buffer, Launch, Loop, Memory, Node, Plan, When, assigns


def lower(plan: Plan) -> Program:
    names = Identifiers(())
    functions = tuple(
        _function(launch, names.of(n, "kernel", launch.stage), overlaps=n > 0 and plan.target.overlaps_launches)
        for n, launch in enumerate(plan.launches)
    )
    used = dict.fromkeys(buffer for launch in plan.launches for buffer in launch.buffers)
    buffers = (*plan.inputs, *plan.outputs, *(buffer for buffer in used if buffer.memory is Memory.WORKSPACE))
    widths = Counter[Buffer]()
    for assign in (assign for launch in plan.launches for assign in assigns(launch.body)):
        for access in (*assign.reads, *assign.targets):
            widths[access.buffer] = max(widths[access.buffer], access.width)
    calls = (
        Interface.Call(f.name, f.blocks, f.threads, f.shared_bytes, arguments, f.cluster_blocks, f.overlaps)
        for f in functions
        for arguments in [tuple(map(buffers.index, f.parameters))]
    )
    alignments = tuple(max(widths[buffer], 1) * buffer.dtype.bytes for buffer in buffers)
    tables = {buffer: plan.pipeline.tables[buffer.tensor].data for buffer in used if buffer.memory is Memory.TABLE}
    return Program(functions, tables, Interface(buffers, alignments, tuple(calls)), plan.target)


def _function(launch: Launch, name: str, *, overlaps: bool) -> Function:
    shared = [buffer for buffer in launch.buffers if buffer.memory is Memory.SHARED]
    offsets = dict(zip(shared, itertools.accumulate((b.aligned_bytes for b in shared), initial=0), strict=False))
    passed = (Memory.INPUT, Memory.WORKSPACE, Memory.OUTPUT)
    parameters = sorted((b for b in launch.buffers if b.memory in passed), key=lambda b: passed.index(b.memory))
    uniform = frozenset(var for var, value in launch.thread_loops.items() if _is_same_across_block(value))
    body = (
        *(LetIndex(var, value) for var, value in launch.thread_loops.items() if var.extent > 1),
        *(Declare(buffer) for buffer in launch.buffers if buffer.memory is Memory.REGISTER),
        *with_edge_blocks_apart(hoisted(_statements(launch.body, {}, Assignments())), uniform),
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
        launch.cluster_blocks,
        launch.tickets,
        overlaps,
    )


def _is_same_across_block(value: Index) -> bool:
    return all(var.name in (Owner.BLOCK, Owner.CLUSTER) for var in value.variables)


def _statements(nodes: Sequence[Node], iteration: Mapping[Var, Index], assignments: Assignments) -> list[Statement]:
    statements: list[Statement] = []
    for node in nodes:
        match node:
            case Barrier():
                statements.append(Sync(node.kind))
            case Assign():
                statements += assignments.lower(node, iteration, None)
            case Ahead() | When():
                body = _statements(node.body, node.iteration if isinstance(node, Ahead) else iteration, assignments)
                statements += guarded(at_values(node.guards, iteration), body)
            case Loop(vector=True, body=(Assign() as assign,)):
                statements += assignments.lower(assign, iteration, node.var)
            case Loop():
                body = _statements(node.body, iteration, assignments)
                if not iteration and (found := interior(node)):
                    body = [If(found[0], tuple(_statements(found[1], iteration, assignments)), tuple(body))]
                statements += body if node.owner.is_parallel else looped(node.var, node.owner is Owner.REGISTER, body)
    return statements
