"""A case, and the verdict on it."""

import functools
import json
import pickle
import random
import traceback
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

import loopwright as lw
from fuzz.extremes import expectation_type
from fuzz.families import FAMILIES
from fuzz.machines import Emulated, Misbehaved, OnGpu, SlowToCompile, compiled_in_time
from fuzz.programs import Program, pipeline_of, ranged_pipeline_of
from fuzz.ranged_programs import sizes_to_try
from fuzz.schedules import random_answers, replayed
from fuzz.torch_programs import TorchProgram
from fuzz.values import input_sets
from loopwright.codegen.cuda.nvrtc import compile_cuda
from loopwright.ir.algebra.dtypes import as_dtype, round_to
from loopwright.ir.algebra.unknowns import largest
from loopwright.ir.hardware.target import TARGETS
from loopwright.ir.loops.steps import STEPS
from loopwright.ir.pipeline.scatters import useful_points
from loopwright.ir.pipeline.values import wide_type
from loopwright.measure.binaries.binary import emit, source_hash
from loopwright.measure.check.arrays import decode, raw_type
from loopwright.measure.check.input_sets import LEAST_SHARPNESS
from loopwright.measure.outcome import UncheckedError
from loopwright.measure.runtime.device import require_card
from loopwright.measure.runtime.layouts import elements_in
from loopwright.support.errors import BadIndexError, CompileError, DeviceError, EmulationError, ScheduleError

RIGHT, REFUSED, BLUNT, MISBEHAVES, SLOW = "right", "refused", "blunt", "misbehaves", "slow to compile"
NOT_FOR_THE_RANGE, LONG = "not for the whole range", "too long to run"
PLANS, COMPILES, SPILLS = "plans", "compiles", "spills"
"""The verdicts on kernels that are not run."""
OF_THE_SPACE = ("default", "space")
"""The origins whose schedules must never be refused."""
SECONDS_FOR_THE_SPACE, SECONDS_FOR_OTHERS = 20, 5
"""How long NVRTC may take. Only for the space's schedules is a longer time a fault."""
MOST_POINTS_A_THREAD = 50_000
PACKED_FOR = TARGETS["h100"].architecture


class Case(NamedTuple):
    """With no steps at all (None), it holds the reference to NumPy or to PyTorch."""

    seed: int
    program: Program
    target: str
    origin: str = "reference"
    steps: tuple | None = None
    sms: int | None = None
    answers: tuple | None = None
    """For a candidate of the space, the names and values of the decisions that it does not leave at their defaults."""

    @property
    def card(self):
        return replace(TARGETS[self.target], sms=self.sms).with_clusters_up_to(self.sms) if self.sms else self.target

    def schedule(self):
        """A candidate is derived again, so that its case shows what today's rules do, and survives shrinking."""
        if self.answers is None:
            return replayed(pipeline_of(self.program), self.card, self.steps)
        given = dict(self.answers)
        return self.walked(lambda name, choices, default: given[name] if given.get(name, ()) in choices else default)

    def walked(self, answer):
        return _space(self.program, self.card).walk(answer).schedule

    def to_json(self):
        steps = self.steps and [step.as_dict() for step in self.steps]
        return json.dumps(self._replace(steps=steps)._asdict())

    @staticmethod
    def from_json(text):
        fields = json.loads(text)
        steps = fields["steps"] and tuple(STEPS[step.pop("step")](**step) for step in fields["steps"])
        steps = None if steps is None else tuple(steps)
        answers = None if fields.get("answers") is None else tuple(map(tuple, fields["answers"]))
        kind = TorchProgram if fields["program"][-1] == "torch" else Program
        return Case(**fields | {"program": kind.from_lists(*fields["program"]), "steps": steps, "answers": answers})

    def __str__(self):
        head = f"{self.program}; seed {self.seed}, {self.target}" + (f" with {self.sms} SMs" if self.sms else "")
        steps = map(str, self.steps or ()) if self.answers is None else [f"decisions: {dict(self.answers)}"]
        return "\n".join([head, *steps])


@functools.lru_cache(maxsize=2)
def _space(program, target):
    return lw.Space(pipeline_of(program), target)


class Verdict(NamedTuple):
    kind: str
    detail: str = ""
    """For a kernel that passed, the hash of its code."""
    packed: bytes | None = None
    """From the machine `packer`, what `judge_packed` takes."""

    @property
    def has_passed(self):
        return self.kind in (RIGHT, PLANS, COMPILES, SPILLS)

    @property
    def is_fault(self):
        return not self.has_passed and self.kind not in (REFUSED, BLUNT, SLOW, NOT_FOR_THE_RANGE, LONG)


def first_case(seed, family="general"):
    drawn, rng = FAMILIES[family], random.Random(seed)
    return Case(seed, drawn.program(seed), rng.choice(drawn.targets), sms=rng.choice(drawn.sms))


def with_steps(case, origin, number, family="general"):
    """The case under the nth schedule from that origin, or None if the planner refused all that were tried."""
    rng = random.Random(f"{case.seed} {origin} {number}")
    if origin in OF_THE_SPACE:
        return _candidate(case._replace(origin=origin), random_answers(rng) if origin == "space" else None)
    steps = FAMILIES[family].sources[origin](_space(case.program, case.card), rng)
    return None if steps is None else case._replace(origin=origin, steps=steps)


def _candidate(case, answer):
    answers, steps = {}, ()

    def noting(name, choices, default):
        if answer and (value := answer(name, choices, default)) != default:
            answers[name] = value
        return answers.get(name, default)

    with suppress(Exception):  # `examine` meets the same error, and reports it with the case
        steps = case.walked(noting).steps
    return case._replace(steps=steps, answers=tuple(answers.items()))


def crash(error):
    last = traceback.extract_tb(error.__traceback__)[-1]
    return Verdict(f"{type(error).__name__} in {last.name}", "".join(traceback.format_exception(error, limit=-6)))


def examine(case, machine):
    try:
        if case.steps is None:
            return _against_eager(case) if case.program.library == "torch" else _against_numpy(case)
        return _against_the_reference(case, machine)
    except CompileError as error:
        is_refusal = case.origin not in OF_THE_SPACE and "could not keep the kernel as it was planned" in str(error)
        return Verdict(REFUSED if is_refusal else "does not compile", str(error))
    except SlowToCompile:
        return Verdict("the space's schedule is slow to compile" if case.origin in OF_THE_SPACE else SLOW)
    except (Misbehaved, EmulationError, DeviceError) as error:
        return Verdict(MISBEHAVES, str(error))
    except Exception as error:
        return crash(error)


def _against_eager(case):
    if difference := case.program.difference_from_eager():
        return Verdict("not PyTorch's result", difference)
    return _if_sharp(pipeline := pipeline_of(case.program), input_sets(pipeline, case.seed, expectation_type(())))


def _if_sharp(pipeline, sets):
    is_empty = not any(spec.size for spec in pipeline.output_specs)
    return Verdict(BLUNT if is_empty or max(x.sharpness for x in sets.values()) < LEAST_SHARPNESS else RIGHT)


def _against_numpy(case):
    """NumPy runs in float64 here, so it is compared with a pipeline that rounds only at its casts.

    NumPy has no gradients, so a program that is differentiated is judged by its function alone.
    """
    unrounded = case.program._replace(allow=(*case.program.allow, "extra_precision"), gradients="", ranges=())
    sets = input_sets(pipeline := pipeline_of(unrounded), case.seed, expectation_type(()))
    for name, expectation in sets.items():
        raws = dict(zip(pipeline.inputs, expectation.inputs, strict=True))
        wide = {x: decode(np, raws[x], spec.dtype).copy() for x, spec in pipeline.inputs.items()}
        results = case.program.by_numpy(*(_in_wide(wide[x], spec) for x, spec in pipeline.inputs.items()))
        outputs = []
        for result, spec in zip(results, pipeline.returned_specs, strict=True):
            if (result.shape, result.dtype) != (spec.shape, wide_type(spec.dtype)):
                return Verdict("not NumPy's type", f"{spec}, where NumPy has {result.dtype}{list(result.shape)}")
            outputs.append(_raw(result, spec.dtype))
        after = {x: _changed(raws[x], wide[x], spec.dtype) for x, spec in pipeline.inputs.items()}
        if missed := [x for x in raws if x not in pipeline.updates and after[x].tobytes() != raws[x].tobytes()]:
            return Verdict("not NumPy's values", f"on the inputs {name!r}, NumPy also changes {missed}")
        if fault := expectation.fault([*outputs, *(after[x] for x in pipeline.updates)]):
            return Verdict("not NumPy's values", f"on the inputs {name!r}, by NumPy, {fault}")
    return _if_sharp(pipeline, sets)


def _in_wide(storage, spec):
    """Return the array that a spec describes, as a view of its storage in the reference's type."""
    return elements_in(storage, replace(spec, dtype=as_dtype(storage.dtype)))


def _raw(values, dtype):
    with np.errstate(all="ignore"):
        rounded = round_to(np, values, dtype) if dtype.is_float else values
        return rounded.astype(dtype.numpy).reshape(-1).view(raw_type(dtype))


def _changed(raw, values, dtype):
    """Return a raw input with these values. A NaN that stays one keeps its bits."""
    return np.where((values != values) & np.isnan(decode(np, raw, dtype)), raw, _raw(values, dtype))


def _against_the_reference(case, machine):
    program, pipeline = case.program, ranged_pipeline_of(case.program)
    try:
        source, interface = emit(schedule := case.schedule())
    except ScheduleError as error:
        return Verdict("the space's schedule is refused" if case.origin in OF_THE_SPACE else REFUSED, str(error))
    try:
        source, interface = emit(schedule.on(pipeline)) if program.ranges else (source, interface)
    except ScheduleError as error:
        return Verdict(NOT_FOR_THE_RANGE, str(error))
    if machine == "planner":
        return Verdict(PLANS, source_hash(source, interface))
    if machine == "compiler":
        compiled = compile_cuda(source, schedule.target.architecture, reuse=False)
        return Verdict(SPILLS if compiled.spill_bytes else COMPILES, source_hash(source, interface))
    trial = _Trial(
        pipeline, _traces(case), schedule.steps, program.has_lengths, case.seed, source_hash(source, interface)
    )
    if machine == "emulator":
        return _judge(trial, Emulated(pipeline, source, interface))
    seconds = SECONDS_FOR_THE_SPACE if case.origin in OF_THE_SPACE else SECONDS_FOR_OTHERS
    compiled = compiled_in_time(source, require_card().target.architecture if machine == "gpu" else PACKED_FOR, seconds)
    if machine == "packer":
        return Verdict(COMPILES, trial.code, pickle.dumps((trial, compiled, interface)))
    return _judge_on_gpu(trial, compiled, interface, case.origin)


class _Trial(NamedTuple):
    """All that it takes to judge a kernel's results."""

    pipeline: lw.Pipeline
    traces: list
    steps: tuple
    has_lengths: bool
    seed: int
    code: str


def judge_packed(packed, origin):
    trial, compiled, interface = pickle.loads(packed)
    require_card()
    try:
        return _judge_on_gpu(trial, compiled, interface, origin)
    except (Misbehaved, DeviceError) as error:
        return Verdict(MISBEHAVES, str(error))


def _judge_on_gpu(trial, compiled, interface, origin):
    """A schedule by hand may leave a large stage to one thread, and hold up all the workers. It is then skipped."""
    has_methods = any(step.kind in ("scatter", "privatize", "sort") for step in trial.steps)
    points = sum(largest(useful_points(stage) if has_methods else stage.points) for stage in trial.pipeline.stages)
    threads = min((largest(call.blocks) * call.threads for call in interface.calls), default=1)
    if origin == "by hand" and points > MOST_POINTS_A_THREAD * threads:
        return Verdict(LONG)
    return _judge(trial, OnGpu(trial.pipeline, compiled, interface))


def _judge(trial, loaded):
    for sizes, fixed, is_as_drawn in trial.traces:
        try:
            sets = input_sets(fixed, trial.seed, expectation_type(trial.steps, trial.has_lengths))
        except (BadIndexError, UncheckedError):  # the program's own indices are out of range at this size
            if is_as_drawn:
                raise
            continue
        runs = [(expectation.inputs, False) for expectation in sets.values()]
        *results, again = loaded.run_each([*runs, (sets["dense"].inputs, True)], sizes)
        for (name, expectation), outputs in zip(sets.items(), results, strict=True):
            if fault := expectation.fault(outputs):
                return Verdict("wrong", f"on the inputs {name!r}{f' at {sizes}' * bool(sizes)}, {fault}")
        if "atomics" not in trial.pipeline.allow and _bits(results[0]) != _bits(again):
            return Verdict(MISBEHAVES, "two runs gave different bits")
    return Verdict(RIGHT, trial.code)


def _traces(case):
    """Return the sizes to run at, each with the pipeline to hold it to, and whether that is the one that was drawn.

    A range is held to a trace of its own at each size, except for gradients. Where those round, and what they make of a
    row that is all masked, depends on the shapes that they were derived for.
    """
    program, found = case.program, []
    for sizes in sizes_to_try(program, case.seed):
        fixed = ranged_pipeline_of(program).at(**sizes) if program.gradients else pipeline_of(program.at(sizes))
        found.append((sizes, fixed, fixed == pipeline_of(program)))
    return found


def _bits(arrays):
    return [array.tobytes() for array in arrays]
