"""Small integers, joins, strides, selections, scatters and in-place writes in Halide, and in the rule sets from it."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import loopwright as lw
from loopwright.support.errors import ExportError
from support import export_cases
from support.consumers import need_module
from support.export_cases import assert_as_numpy, integers, traced_as_they_lie
from support.halide_exports import InHalide, exported
from support.running import normal

need_module("halide")

CASES = export_cases.cases(power=False)
RULES = ("halide", "li2018", "anderson2021")


@pytest.fixture(params=[pytest.param(False, id="cpu"), pytest.param(True, id="gpu", marks=pytest.mark.gpu)])
def halide(request):
    return InHalide(gpu=request.param)


def default(function, *arrays, rules="halide", pin=None, **options):
    return lw.Space(traced_as_they_lie(function, *arrays, **options), "h100", rules=rules, pin=pin).default.schedule


def assert_matches(halide, function, *arrays, **options):
    schedule = default(function, *arrays, **options)
    assert_as_numpy(halide.run(lw.build(schedule), *arrays), function, arrays)
    return schedule


def atomics(schedule):
    return set(re.findall(r"\s(?:atom|red)\.(\S+)", exported(schedule).ptx()))


def equalised(image):
    counts = np.bincount(image.ravel(), minlength=256)
    return (np.cumsum(counts) * 255 // image.size).astype(np.uint8)[image]


def embedding_gradient(ids, gradient):
    table = np.zeros((700, gradient.shape[1]), np.float32)
    np.add.at(table, ids, gradient)
    return table


def leapfrog(x, v):
    """Each argument's new values need the old ones of the other, and so does the result."""
    energy, old = (x * x + v * v).sum(), x.copy()
    x[1:] += v[:0:-1]
    v[v > 0] = -1
    v -= old
    return energy


def append(cache, row, length):
    cache[:, length] = row


@pytest.mark.parametrize("name", CASES)
def test_each_kind_of_operation_matches_numpy(halide, name):
    function, arrays = CASES[name]()
    assert_matches(halide, function, *arrays)


@pytest.mark.parametrize("mode", ["constant", "edge"])
def test_a_padded_stage_can_be_computed_in_the_tiles_of_its_reader(halide, mode):
    def blur(x):
        doubled = lw.compute(x.shape, lambda i, j: x[i, j] * 2, name="doubled")
        padded = np.pad(doubled, 1, mode)
        return lw.compute(x.shape, lambda i, j: padded[i, j] + padded[i + 2, j + 2], name="blurred")

    x = integers(21, 70, dtype=np.uint16)
    schedule = lw.Schedule(lw.trace(blur, x), "h100")
    for stage in schedule.pipeline.stages[1:-1]:
        schedule = schedule.inline(stage.name)
    schedule = schedule.split("blurred", "j", 32, "lane").bind("blurred", "i", "block").bind("blurred", "j", "block")
    schedule = schedule.bind("blurred", "lane", "lane").compute_at("doubled", "blurred", "j", "shared")
    schedule = schedule.fuse("doubled", ["i", "j"], "point").split("doubled", "point", 32, "lane")
    padded = np.pad(x * 2, 1, mode)
    result = halide.run(lw.build(schedule.bind("doubled", "lane", "lane")), x)
    assert_array_equal(result, padded[:-2, :-2] + padded[2:, 2:])


@pytest.mark.parametrize("rules", RULES)
def test_histogram_equalisation_counts_with_atomic_additions_and_matches_numpy(halide, rules):
    schedule = assert_matches(halide, equalised, integers(301, 233, dtype=np.uint8), rules=rules)
    assert atomics(schedule) == {"global.add.u64", *(["shared.add.u64"] if rules == "halide" else [])}


@pytest.mark.parametrize(
    ("terms", "columns", "rules", "allow"),
    [(40, 24, "halide", ()), (3001, 3, "li2018", ()), (901, 5, "anderson2021", ("atomics",))],
)
def test_a_scatter_of_floats_keeps_its_terms_in_order_unless_atomics_are_allowed(halide, terms, columns, rules, allow):
    arrays = integers(terms, dtype=np.int32, low=-9, high=40), normal(terms, columns).round(1)
    schedule = assert_matches(halide, embedding_gradient, *arrays, rules=rules, allow=allow)
    assert atomics(schedule) == ({"global.add.f32"} if allow else set())


def test_scatters_of_every_reducer_match_numpy_with_no_compare_and_swap(halide):
    def function(ids, small, real):
        tables = [np.full(20, 3, small.dtype) for _ in range(4)] + [np.ones(20, np.float32) for _ in range(2)]
        for table, ufunc in zip(tables, (np.add, np.minimum, np.bitwise_xor, np.multiply), strict=False):
            ufunc.at(table, ids, small)
        np.maximum.at(tables[4], ids, real)
        np.multiply.at(tables[5], ids, 1 + real / 16)
        return np.stack(tables[:4]), np.stack(tables[4:])

    ids, small = integers(15, 13, dtype=np.int64, low=-5, high=11), integers(15, 13, dtype=np.int16) | 1
    assert atomics(assert_matches(halide, function, ids, small, normal(15, 13))) == {"global.add.u32"}


@pytest.mark.parametrize("rules", RULES)
def test_a_large_scatter_visits_each_term_once_under_each_set_of_rules(rules):
    specs = lw.spec(1 << 20, "int32"), lw.spec(1 << 20)

    def function(ids, weights):
        return np.bincount(ids, minlength=1 << 22), np.histogram(ids, 1 << 12, (0, 1 << 22), weights=weights)[0]

    schedule = lw.Space(lw.trace(function, *specs), "h100", rules=rules).default.schedule
    assert sorted(step.kind for step in schedule.steps if step.kind in ("scatter", "sort")) == ["scatter", "sort"]
    assert max(nest.stage.points for nest in schedule.nests) <= 1 << 28
    assert max(launch.blocks for launch in schedule.plan.launches) >= schedule.target.sms


@pytest.mark.parametrize("rules", RULES)
def test_writes_into_arguments_see_the_old_values(halide, rules):
    assert_matches(halide, leapfrog, normal(1001), normal(2002)[::-2], rules=rules)


def test_every_read_of_an_argument_comes_before_its_write(tmp_path):
    import halide as hl

    module = exported(default(leapfrog, normal(1001), normal(1001)))
    inputs, pipeline = module.build(gpu=False)
    path = tmp_path / "lowered.txt"
    pipeline.compile_to_lowered_stmt(str(path), inputs, hl.StmtOutputFormat.Text, hl.Target(module.CPU_TARGET))
    text = path.read_text()
    for name in "xv":
        assert [*re.finditer(rf"\b{name}\[", text)][-1].start() < re.search(rf"produce new_{name}\b", text).start()


def test_appending_a_row_writes_only_that_row(halide):
    import halide as hl

    arrays = normal(3, 50, 8), normal(3, 8), np.array(-7, np.int32)
    module, new = exported(assert_matches(halide, append, *arrays)), np.full((3, 50, 8), 5, np.float32)
    inputs, pipeline = module.build(gpu=False)
    pipeline.compile_to_callable(inputs, hl.Target(module.CPU_TARGET))(*map(hl.Buffer, (*arrays, new)))
    assert_array_equal(new[:, -7], arrays[1])
    assert (np.delete(new, -7, axis=1) == 5).all()


def test_run_refuses_arguments_that_it_could_not_change_or_lay_out():
    x = normal(1001)
    run = exported(default(leapfrog, x, x)).run
    with pytest.raises(ValueError, match="must not overlap"):
        run(x, x[::-1], gpu=False)
    with pytest.raises(ValueError, match="v is changed in place, so it must be a writable"):
        run(x, np.broadcast_to(x[0].copy(), x.shape), gpu=False)
    with pytest.raises(ValueError, match="must repeat its values"):
        exported(default(np.negative, np.broadcast_to(x[0], 9))).run(x[:9], gpu=False)


def test_steps_of_scatters_and_selections_that_halide_lacks_are_named(tmp_path):
    counts = lw.Schedule(lw.trace(lambda x: np.bincount(x, minlength=256), lw.spec(999, "uint8")), "h100")
    (name,) = (stage.name for stage in counts.pipeline.stages if stage.reducer)
    with pytest.raises(ExportError, match=r"privatize\(.*one copy"):
        lw.export(counts.scatter(name).privatize(name, 32), "halide", tmp_path)
    best = lw.Schedule(lw.trace(lambda x: np.sort(x)[-4:], lw.spec(99)), "h100")
    with pytest.raises(ExportError, match=r"presort\("):
        lw.export(best.presort(best.pipeline.stages[0].name, 4), "halide", tmp_path)
