"""A short run of the fuzzer, and proof that it finds, shrinks and replays a fault."""

import itertools
import math
import pickle

import numpy as np
import pytest

from fuzz import cases
from fuzz.campaign import Campaign, Worker
from fuzz.cases import RIGHT, Case, Verdict, examine, first_case
from fuzz.drawing import BINARY, UNARY, random_program
from fuzz.packs import Packing, Unpacking
from fuzz.programs import Line, Program, pipeline_of
from fuzz.shrinking import shrunk
from fuzz.torch_programs import TorchProgram
from loopwright.ir.algebra.dtypes import DTYPES
from loopwright.ir.algebra.expr import Op, walk
from loopwright.ir.algebra.ops import OPERATIONS
from loopwright.ir.loops.steps import Bind, Split, Unroll
from support.consumers import need_module
from support.running import SEEDS

MACHINES = ["emulator", pytest.param("gpu", marks=pytest.mark.gpu)]
LINES = (
    Line("x", (48, 37), "float32"),
    Line("y", (48, 37), "float32", "np.tanh({0})", ("x",)),
    Line("z", (48, 37), "float32", "np.cumsum({0}, 0)", ("y",)),
    Line("top", (48,), "float32", "np.max({0}, 1)", ("z",)),
)
STEPS = (Bind("max", "i", "block"), Split("max", "k", 4), Unroll("max", "k_inner"))
CASE = Case(0, Program(LINES, ("top", "y")), "h100", "by hand", STEPS)


def is_small(seed):
    """Under a poor schedule, a program of many more terms can take the emulator minutes."""
    return sum(stage.points for stage in pipeline_of(random_program(seed)).stages) <= 10**6


@pytest.mark.slow
@pytest.mark.parametrize("machine", MACHINES)
def test_a_short_campaign_finds_no_fault(machine):
    faults, seeds = [], (seed for seed in itertools.count() if machine == "gpu" or is_small(seed))
    campaign = Campaign(machine, seeds, lambda worker, case, verdict: faults.append(f"{case}\n{verdict}"))
    campaign.run(kernels=SEEDS, seconds=float("inf"), jobs=1)
    assert not faults, "\n\n".join(faults)
    assert all(campaign.counts[f"{origin}: {RIGHT}"] for origin in ("reference", "space", "by hand", "mutated"))


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize(
    ("family", "step"),
    [
        ("chains", "chain"),
        pytest.param("contractions", "tensorize", marks=pytest.mark.slow),
        pytest.param("ranges", "bind", marks=pytest.mark.slow),
        pytest.param("images", "compute_at", marks=pytest.mark.slow),
    ],
)
def test_a_short_campaign_of_a_family_finds_no_fault(machine, family, step):
    faults = []
    campaign = Campaign(machine, itertools.count(), lambda _, *found: faults.append(found), family=family)
    campaign.run(kernels=SEEDS // 5, seconds=float("inf"), jobs=1)
    assert not faults, "\n\n".join(f"{case}\n{verdict}" for case, verdict in faults)
    assert campaign.steps[step]


@pytest.mark.slow
@pytest.mark.parametrize("machine", MACHINES)
def test_a_short_campaign_of_pytorch_programs_finds_no_fault(machine):
    need_module("torch")
    faults = []
    campaign = Campaign(machine, itertools.count(), lambda _, *found: faults.append(found), family="torch")
    campaign.run(kernels=SEEDS // 5, seconds=float("inf"), jobs=1)
    assert not faults, "\n\n".join(f"{case}\n{verdict}" for case, verdict in faults)


def packed(folder, family):
    campaign = Packing(folder / "pack.xz", [0, 1], lambda _, *found: pytest.fail(str(found)), family)
    campaign.run(math.inf, math.inf, 1)
    return campaign.kernels, Unpacking([folder / "pack.xz"], lambda _, *found: pytest.fail(str(found)))


@pytest.mark.slow
def test_a_pack_holds_every_kernel_that_compiled(tmp_path, monkeypatch):
    count, unpacking = packed(tmp_path, "general")
    monkeypatch.setattr(Worker, "call", lambda _, judge, kernel, origin: Verdict(RIGHT, pickle.loads(kernel)[0].code))
    unpacking.run(math.inf, math.inf, 2)
    assert unpacking.kernels == count > 2


@pytest.mark.gpu
def test_the_kernels_of_a_pack_are_right(tmp_path):
    count, unpacking = packed(tmp_path, "general")
    unpacking.run(math.inf, math.inf, 1)
    assert unpacking.kernels == count > 2


@pytest.mark.slow
def test_a_lowering_that_is_not_pytorchs_is_found(monkeypatch):
    need_module("torch")
    from loopwright.aten.operators import OPERATORS

    lines = Line("x", (3, 8), "float32"), Line("y", (3, 8), "float32", "{0}.tanh()", ("x",))
    case = Case(0, TorchProgram(lines, ("y",), gradients="too", library="torch"), "h100")
    assert examine(Case.from_json(case.to_json()), "emulator").kind == RIGHT
    monkeypatch.setitem(OPERATORS, "aten.tanh", OPERATORS["aten.sin"])
    assert examine(case, "emulator").kind == "not PyTorch's result"


def test_the_programs_use_every_operation_and_type():
    def alone(kind, text):
        x = Line("x", (3,), {"float": "float32", "int": "int32"}.get(kind, kind))
        return Program((x, Line("y", (3,), "", text, ("x", "x"))), ("y",))

    tabled = [alone(kind, text) for table in (UNARY, BINARY) for kind, texts in table.items() for text in texts]
    pipelines = [pipeline_of(program) for program in [*tabled, *map(random_program, range(100))]]
    nodes = {node for pipeline in pipelines for stage in pipeline.stages for node in walk(stage.body)}
    assert {node.name for node in nodes if isinstance(node, Op)} == set(OPERATIONS)
    assert {spec.dtype.name for pipeline in pipelines for spec in pipeline.inputs.values()} == set(DTYPES)


@pytest.mark.parametrize("machine", MACHINES)
def test_a_maximum_that_loses_a_nan_is_found(monkeypatch, machine):
    def emit(schedule):
        source, interface = right(schedule)
        return source.replace("= lw_max_nan(", "= fmaxf("), interface

    right = cases.emit
    assert examine(CASE, machine).kind == RIGHT
    monkeypatch.setattr(cases, "emit", emit)
    verdict = examine(CASE, machine)
    assert verdict.kind == "wrong"
    assert "special" in verdict.detail


def test_a_reference_that_is_not_numpys_is_found(monkeypatch):
    case = CASE._replace(steps=None)
    assert examine(case, "emulator").kind == RIGHT
    monkeypatch.setattr(Program, "by_numpy", lambda self, x: (x.max(1), x))
    assert examine(case, "emulator").kind == "not NumPy's values"


@pytest.mark.parametrize("text", ["np.dot({0}, {1})", "np.inner({0}, {1}.T)", "np.tensordot({0}, {1}, 1)"])
def test_a_lone_zero_times_a_nan_is_a_nan_for_both_judges(text):
    lines = Line("a", (1,), "float64"), Line("b", (1, 3), "float64"), Line("c", (3,), "float64", text, ("a", "b"))
    program, arrays = Program(lines, ("c",)), (np.zeros(1), np.array([[np.nan, np.inf, 1]]))
    for (result,) in (program.by_numpy(*arrays), pipeline_of(program).reference(*arrays)):
        np.testing.assert_array_equal(result, [np.nan, np.nan, 0])


def test_shrinking_keeps_only_what_the_fault_needs():
    def has_a_ragged_split(case):
        depth = max(stage.depth for stage in pipeline_of(case.program).stages)
        return STEPS[1] in case.steps and depth > 4 and depth % 4

    small = shrunk(CASE, has_a_ragged_split, seconds=60)
    assert small.steps == STEPS[1:2]
    assert [(line.name, line.text) for line in small.program.lines] == [("z", ""), ("top", "np.max({0}, 1)")]
    assert small.program.inputs[0].shape == (1, 9)


@pytest.mark.parametrize("case", [CASE, first_case(3)])
def test_a_case_is_stored_whole(case):
    assert Case.from_json(case.to_json()) == case
