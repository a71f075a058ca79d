"""The public interface keeps what `tests/frozen/` lists, and the reference says what it is today."""

import functools
import json
import re
from inspect import Parameter
from pathlib import Path
from types import SimpleNamespace

import pytest

import loopwright as lw
from loopwright import plugins
from loopwright.api.training import Evaluation
from loopwright.cost_model.training.metrics import Scores
from loopwright.ir.loops.steps import STEPS
from loopwright.search.collection.tally import Collection
from loopwright.search.replay import sources as replay
from support.interface import DOCS, PROGRAM, documented, entries, member, parameters, parse, rows, usage

FROZEN = Path(__file__).parents[1] / "frozen"
RECORDS = FROZEN / "dataset/1/records.parquet"
NAMES, COMMANDS, JSON_KEYS, WORDS = (
    entries((FROZEN / f"{name}.txt").read_text()) for name in ("names", "commands", "json_keys", "words")
)
USAGES = [["loopwright", *usage(PROGRAM)], *(["loopwright", name, *usage(x)] for name, x in PROGRAM.commands.items())]
BY_POSITION = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
GATHERING = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def keeps(old, new):
    """Whether each call that fitted the old parameters means the same with the new."""
    now, before = {each.name: each for each in new}, {each.name for each in old}
    positions = [[each.name for each in some if each.kind in BY_POSITION] for some in (old, new)]
    gathers = any(each.kind is Parameter.VAR_POSITIONAL for each in old)

    def is_kept(each):
        kinds = {each.kind} if each.kind in GATHERING else {each.kind, Parameter.POSITIONAL_OR_KEYWORD}
        found = now.get(each.name)
        return found and found.kind in kinds and each.default in (each.empty, found.default)

    return (
        all(map(is_kept, old))
        and positions[0] == positions[1][: None if gathers else len(positions[0])]
        and all(each.name in before or each.default is not each.empty or each.kind in GATHERING for each in new)
    )


@pytest.mark.parametrize(
    ("old", "new", "is_kept"),
    [
        ("a, *, b=1", "a, b=1, *, c=2", True), ("a", "a=1, **more", True), ("a, b", "b, a", False),
        ("a", "b", False), ("a=1", "a=2", False), ("a=1", "a", False), ("a", "a, *, b", False), ("a", "*, a", False),
        ("a", "a, /", False), ("a, *, b=1", "a", False), ("*a", "b=1, *a", False),
    ],
)  # fmt: skip
def test_only_additions_that_break_nobody_are_allowed(old, new, is_kept):
    assert keeps(parse(f"f({old})")[1], parse(f"f({new})")[1]) == is_kept


def test_every_frozen_name_keeps_its_signature():
    for name, old in map(parse, NAMES):
        member(name)
        assert old is None or keeps(old, parameters(name)), name


def test_jit_keeps_its_options():
    own = {"allow": (), "emulate": True, "resize_budget": 1, "widen": False}
    of_tune = {each.name: each.default for each in parameters("lw.tune")[1:] if each.name != "target"}
    assert lw.jit(lambda x: x, **own, **of_tune).__name__ == "<lambda>"


def test_every_frozen_command_keeps_its_arguments_and_flags():
    def name(words):
        return [word for word in words if word.isalpha() and word.islower()]

    def positional(words):
        return [word for word in words if "--" not in word]

    for old in map(str.split, COMMANDS):
        (new,) = [words for words in USAGES if name(words) == name(old)]
        assert set(old) <= set(new)
        assert all(word.startswith("[") for word in set(new) - set(old))
        assert positional(new)[: len(positional(old))] == positional(old)


def test_the_reference_has_every_public_name_as_it_is():
    listed = dict(map(parse, documented()))
    modules = {"lw": lw, "lw.dataset": lw.dataset, "lw.workloads": lw.workloads, "lw.printing": lw.printing}
    exported = {f"{prefix}.{name}" for prefix, module in modules.items() for name in module.__all__} - set(modules)
    assert exported | {f"Schedule.{kind}" for kind in STEPS} | {parse(each)[0] for each in NAMES} <= set(listed)
    for name, written in listed.items():
        member(name)
        assert written is None or written == parameters(name), name


def test_the_reference_has_every_command_as_it_is():
    (block,) = re.findall(r"```text\n(.*?)```", (DOCS / "reference.md").read_text(), re.DOTALL)
    assert [line.split() for line in entries(block)] == USAGES


def test_the_reference_has_every_environment_variable():
    package = Path(lw.__file__).parent
    text = "".join(file.read_text() for part in package.iterdir() for file in part.glob("**/*.py"))
    text += "".join(file.read_text() for file in package.glob("*.py"))
    read = {*re.findall(r"LOOPWRIGHT_\w+", text), *re.findall(r'environ\.get\("(\w+)"', text)}
    assert read == {first[0] for first, *_ in rows("reference.md") if re.fullmatch("[A-Z_]+", first[0])}


def test_the_examples_and_the_docs_import_nothing_internal():
    files = [*DOCS.parent.glob("examples/*.py"), *DOCS.glob("**/*.md"), DOCS.parent / "README.md"]
    text = "".join(file.read_text() for file in files)
    assert not re.findall(r"(?:from|import) loopwright\.\w+", text)
    assert set(re.findall(r"(?:\blw\.|from loopwright import )(\w+)", text)) <= set(lw.__all__)


ARGUMENTS = {
    "tune": "row_sum --budget 0 --model analytic --strategy li2018", "show": ".",
    "export": ". --to torch --out to", "collect": "--records 1", "dataset": "records.parquet", "train": "--out m.npz",
    "evaluate": "", "report": ". --out page.html", "profile": ".", "list": "", "cache": "", "doctor": "",
}  # fmt: skip


@pytest.fixture
def without_the_slow_parts(monkeypatch):
    """Stub out the slow work. The commands choose their JSON keys themselves, whatever the stubs return."""
    scores = {"all": {"model": Scores(1.0, 1.0, None, None)}}
    model = SimpleNamespace(seen=(), save=lambda path: None)
    assert all(map(callable, (lw.collect, lw.train, lw.evaluate, lw.report)))  # or `lw` would keep the stubs
    monkeypatch.setattr("loopwright.api.collecting.collect", lambda *_, **__: Collection("a card"))
    monkeypatch.setattr("loopwright.api.training.train", lambda *_, **__: model)
    monkeypatch.setattr("loopwright.api.training.evaluate", lambda *_, **__: Evaluation("all", False, {}, {}, scores))
    monkeypatch.setattr("loopwright.reports.page.report", lambda *_, **__: "")
    monkeypatch.setattr(replay, "shipped", lambda: {each.name: each for each in replay.from_file(RECORDS)})


@pytest.mark.parametrize(
    "line",
    [
        pytest.param(line, id=line.split()[0], marks=[pytest.mark.gpu] * line.startswith("profile"))
        for line in JSON_KEYS
    ],
)
def test_json_keeps_its_keys_and_the_reference_has_them(line, run, without_the_slow_parts):
    command, *frozen = line.split()
    Path("records.parquet").write_bytes(RECORDS.read_bytes())
    Path("run.json").write_bytes((FROZEN / "document/1/run.json").read_bytes())
    Path("schedule.json").write_text(lw.Space(lw.workloads.get("row_sum")).default.schedule.to_json())
    status, output, errors = run(command, *ARGUMENTS[command].split(), "--json")
    assert status == 0, errors
    result = json.loads(output)
    for key in frozen:
        functools.reduce(lambda found, part: found[0 if part == "0" else part], key.split("."), result)
    (listed,) = [cells[2] for cells in rows("reference.md") if cells[0] == [command]]
    assert set(listed) == set(result)


def test_every_frozen_word_is_still_known(run, without_the_slow_parts):
    known = {kind: {row["name"] for row in listed} for kind, listed in json.loads(run("list", "--json")[1]).items()}
    graph = lw.Space(lw.workloads.get("row_sum")).default.schedule.graph()
    known["entry_points"] = set().union(*plugins.GROUPS.values())
    known["node_attributes"], known["edge_attributes"] = (set().union(*x.values()) for x in (graph.nodes, graph.edges))
    for kind, *words in map(str.split, WORDS):
        assert set(words) <= known[kind]


@pytest.mark.parametrize("name", ["row_sun", ["row_sum"], None])
def test_a_workload_needs_a_known_name(name):
    with pytest.raises(lw.Error, match="unknown workload"):
        lw.workloads.get(name)


def test_tracing_keeps_its_names_for_stages_and_loops():
    for name, *frozen in map(str.split, entries((FROZEN / "stages.txt").read_text())):
        nests = lw.Schedule(lw.workloads.get(name)).nests
        assert [f"{nest.name}:{','.join(loop.name for loop in nest.loops)}" for nest in nests] == frozen
