"""The public interface as it is today, and the notation in which the frozen list and the reference write it."""

import dataclasses
import functools
import inspect
import re
from pathlib import Path

import typer

import loopwright as lw
from loopwright.api.training import Evaluation
from loopwright.cli import app
from loopwright.cost_model.models.protocol import Timings
from loopwright.cost_model.training.metrics import Scores
from loopwright.exports.common.request import Request
from loopwright.measure.runtime.device import Card
from loopwright.search.collection.tally import Collection
from loopwright.search.ranges.range_search import SizeTime

DOCS = Path(__file__).parents[2] / "docs"
PROGRAM = typer.main.get_command(app)


@functools.cache
def owners():
    """What the public functions return or pass on, by the reference's name for it. A class stands in where an instance
    needs a GPU or minutes."""
    scorers = []

    class FirstOnly:
        def __init__(self, scorer, seed):
            scorers.append(scorer)
            self.waiting = [scorer.space.default]

        def ask(self, count):
            return [self.waiting.pop()] if self.waiting else []

        def tell(self, trials):
            pass

    pipeline = lw.trace(lambda x: x.sum(axis=1), lw.spec((8, 64)))
    result = lw.tune(pipeline, strategy=FirstOnly, model="analytic", budget=0)
    (scorer,), (stage,), schedule = scorers, pipeline.stages, result.schedule
    launch, program = schedule.plan.launches[0], lw.printing.lower(schedule)
    return {
        "lw": lw, "Pipeline": pipeline, "Spec": pipeline.inputs["x"], "DType": pipeline.inputs["x"].dtype,
        "Size": lw.Size("n", 1, 2), "SizeTime": SizeTime({}, 1.0, 0),
        "Stage": stage, "Var": stage.axes[0], "Monoid": stage.reducer, "Reducer": lw.Reducer(0.0, max),
        "Schedule": schedule, "Step": schedule.steps[0], "Target": schedule.target, "Card": Card, "Plan": schedule.plan,
        "Launch": launch, "Statement": launch.statements[0], "Kernel": result.kernel,
        "Result": result, "Trial": result.trials[0], "Space": scorer.space, "Candidate": scorer.space.default,
        "Decision": scorer.space.default.decisions[0], "Scorer": scorer, "Point": scorer.complete([{}])[0],
        "CostModel": lw.CostModel, "FeatureModel": lw.FeatureModel(len),
        "Timings": Timings, "Evaluation": Evaluation, "Scores": Scores, "Collection": Collection, "Jitted": lw.jit(abs),
        "Request": Request(schedule, "name"), "Program": program, "Interface": program.interface,
        "Function": program.functions[0], "Buffer": program.interface.buffers[0], "Index": stage.axes[0].index,
    }  # fmt: skip


def member(dotted):
    """Raises an AttributeError if there is none."""
    first, *rest, last = dotted.split(".")
    owner = functools.reduce(getattr, rest, owners()[first])
    is_field = dataclasses.is_dataclass(owner) and last in (field.name for field in dataclasses.fields(owner))
    return None if is_field else getattr(owner, last)


def parameters(dotted):
    found = inspect.signature(member(dotted)).parameters.values()
    return [each.replace(annotation=each.empty) for each in found if each.name != "self"]


def parse(entry):
    """`lw.spec(shape, dtype="float32")` as a name and parameters. With no brackets, those are None."""
    name, bracket, rest = entry.partition("(")
    return name, list(inspect.signature(eval(f"lambda {rest[:-1]}: 0")).parameters.values()) if bracket else None


def usage(command):
    """Its arguments and flags: in brackets if optional, with a default or X for a value, and with dots if repeated."""
    words = []
    for each in command.params:
        word, is_option = "/".join([*each.opts, *each.secondary_opts]), each.opts[0].startswith("-")
        if is_option and not each.is_flag:
            word += f"={'X' if each.default is None else each.default}"
        word = word if is_option else word.upper()
        words.append((word if each.required else f"[{word}]") + "..." * (each.multiple or each.nargs < 0))
    return words


def entries(text):
    """An indented line continues the one before, and # starts a comment."""
    return list(filter(None, re.sub(r"\n +", " ", re.sub(r" *#.*", "", text)).splitlines()))


def rows(page):
    """The code in each cell of each row of a page's tables."""
    lines = (line for line in (DOCS / page).read_text().splitlines() if line.startswith("| `"))
    return [[re.findall(r"`([^`]+)`", cell) for cell in line[2:].split(" | ")] for line in lines]


def documented():
    """The entries of the reference, and of the two pages that it includes."""
    found = [f"Schedule.{first[0]}" for first, *_ in rows("schedules.md") if first[0].endswith(")")]
    for first, second, *_ in (*rows("reference.md"), *rows("printers.md")):
        found += [entry for entry in first if entry.startswith("lw.")]
        found += [first[0] + entry for entry in second if entry.startswith(".")]
    return found
