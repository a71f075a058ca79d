"""An illegal step, or an illegal whole, is refused with its reason."""

import itertools

import pytest

import loopwright as lw


def centred(x):
    total = lw.reduce("sum", 64, 4096, lambda i, k: x[i, k], name="total")
    return lw.compute(x.shape, lambda i, j: x[i, j] - total[i], name="out")


START = lw.Schedule(lw.trace(centred, lw.spec((64, 4096))))


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        (lambda s: s.split("totl", "k", 4), "unknown stage 'totl': did you mean 'total'"),
        (lambda s: s.split("total", "q", 4), "unknown loop 'q': choose from i, k"),
        (lambda s: s.split("total", "k", 0), "at least 1"),
        (lambda s: s.split("total", "k", 2.5), "factor must be a whole number"),
        (lambda s: s.split("total", "k", 4, "i"), "empty or taken"),
        (lambda s: s.reorder("total", None), "expected a list of names"),
        (lambda s: s.bind("total", "k", "lane"), "would race.*use rfactor"),
        (lambda s: s.bind("total", "i", "lane"), "does not divide a warp"),
        (lambda s: s.bind("total", "i", "thread"), "unknown owner 'thread'"),
        (lambda s: s.bind("total", "i", "block").unroll("total", "i"), "already bound to blocks"),
        (lambda s: s.rfactor("total", "i", "warp"), "not a reduction"),
        (lambda s: s.fuse("total", ["i", "k"]), "cannot share a counter"),
        (lambda s: s.fuse("out", ["j", "i"]), "must be adjacent"),
        (lambda s: s.reorder("out", ["i", "i"]), "named twice"),
        (lambda s: s.vectorize("out", "i"), "only the innermost loop, 'j'"),
        (lambda s: s.inline("total"), "over 16 terms, needs loops of its own"),
        (lambda s: s.compute_at("out", "total", "i"), "an output must be computed whole"),
        (lambda s: s.consume_at("out", "total", "k"), "not yet complete"),
        (lambda s: s.compute_at("total", "out", "i").split("out", "i", 2), "shape the loops first"),
        (lambda s: s.compute_at("total", "out", "i").bind("total", "i", "block"), "inside the blocks of 'out'"),
        (lambda s: s.cache("total", "out", "i"), "unknown tensor 'out'"),
        (lambda s: s.cache("total", "x", "i", "local"), "unknown memory 'local'"),
        (lambda s: s.cache("total", "x", "i", order=["k"]), "each axis of the tile once"),
        (lambda s: s.peel("total", "i", "x", 4), "does not run along contiguous elements"),
        (lambda s: s.split("total", "k", 4).peel("total", "k", "x", 4), "peel first, then split"),
        (lambda s: s.merge("out", "total"), "both must be maps or reductions over the same axes"),
        (lambda s: s.reuse("out", "total"), "'total' is not a cache"),
        (lambda s: s.cache("total", "x", "i").reuse("out", "x_shared"), "reads beyond the tile"),
        (lambda s: s.compute_at("total", "out", "i").cache("out", "x", "j").reuse("total", "x_shared"), "beyond"),
        (lambda s: s.roll_up("out", "total"), "must fold the same terms"),
        (lambda s: s.split("out", "j", 4).cache_output("out"), "loops were already changed"),
        (lambda s: s.stream("out", "total"), "unknown tensor 'total'"),
        (lambda s: s.prefetch("total"), "only a stage that cache or compute_at"),
    ],
)
def test_an_illegal_step_is_refused_with_its_reason(steps, cause):
    with pytest.raises(lw.Error, match=cause):
        steps(START)


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        (lambda s: s.bind("total", "i", "warp"), "2048 threads, over 1024"),
        (lambda s: s.cache("total", "x", None), "1048576 bytes of shared memory"),
        (lambda s: s.cache("total", "x", "i", "register"), "each thread has 16,388 bytes"),
        (lambda s: s.unroll("out", "i").unroll("out", "j"), "262,144 unrolled copies"),
        (lambda s: s.bind("out", "j", "block").compute_at("total", "out", "i"), "blocks share nothing"),
        (lambda s: s.bind("total", "i", "block").cache("total", "x", "i").prefetch("x_shared"), "cannot run ahead"),
        (lambda s: s.bind("total", "i", "cluster"), "64 blocks, and h100 allows at most 8"),
        (lambda s: s.cache("total", "x", "i", "parked").reuse("out", "x_parked"), "from outside the kernel"),
        (lambda s: s.occupy("out", 99), "do not fit on one SM"),
    ],
)
def test_steps_that_are_illegal_together_are_refused_with_the_reason(steps, cause):
    schedule = steps(START)
    assert str(schedule).startswith("not yet a legal schedule")
    with pytest.raises(lw.Error, match=cause):
        lw.build(schedule)


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        *((lambda s, to=to: s.bind("sum", "i", to), "bind it first") for to in ("block", "cluster", "warp", "lane")),
        (lambda s: s.peel("sum_2", "i", "x", 4), "alignment changes from one term to the next"),
    ],
)
def test_a_later_step_cannot_break_a_reduction_across_rows(steps, cause):
    both = lw.Schedule(lw.trace(lambda x: (x.sum(1), x.sum(0)), lw.spec((8, 37)))).consume_at("sum_2", "sum", "i")
    with pytest.raises(lw.Error, match=cause):
        steps(both)


def test_a_step_leaves_its_schedule_as_it_was():
    before = str(START)
    after = START.split("total", "k", 100).bind("total", "i", "block")
    assert str(START) == before
    assert "for total.i in 0..64 (block):\n" in str(after)
    assert "for total.k in 0..41:" in str(after)
    assert "tail masked" in str(after)


def test_the_graph_of_a_schedule_is_numeric():
    graph = lw.Space(START.pipeline).sample(0).graph()
    rows = [list(attributes.values()) for _, attributes in graph.nodes(data=True)]
    assert len({len(row) for row in rows}) == 1
    assert all(type(value) is float for row in rows for value in row)
    assert any(attributes["reads"] for *_, attributes in graph.edges(data=True))


def test_a_stage_that_has_lost_its_readers_cannot_be_placed_even_in_itself():
    pipeline = lw.trace(lambda x: x.sum(keepdims=True).argmax() + x, lw.spec(8, "int64"))
    with pytest.raises(lw.Error, match="no stage reads it"):
        lw.Schedule(pipeline).inline("argmax").compute_at("sum", "sum", None)


def test_the_graph_tells_a_coalesced_access_from_a_strided_one():
    def graph(lanes_along, blocks_along):
        start = lw.Schedule(lw.trace(lambda a, b: a @ b, lw.spec((32, 32)), lw.spec((32, 32))))
        ordered = start.reorder("matmul", [blocks_along, lanes_along, "k"])
        return ordered.bind("matmul", blocks_along, "block").bind("matmul", lanes_along, "lane").graph()

    strides = [
        {node["lane_stride"] for _, node in graph(*axes).nodes(data=True) if node["is_access"]} for axes in ("ji", "ij")
    ]
    assert strides == [{0, 1}, {0, 32}]


def test_schedules_with_different_accesses_have_different_graphs():
    space = lw.Space(lw.trace(lambda a, b: a @ b, lw.spec((256, 128)), lw.spec((128, 512))), "h100")
    found = {}
    for order, lanes in itertools.product(("rows", "snake"), (4, 8)):
        schedule = space.complete({"matmul.order": order, "matmul.lanes": lanes}).schedule
        graph = schedule.graph()
        numbers = [[*x.values()] for x in (*graph.nodes.values(), *graph.edges.values())]
        found[lw.build(schedule).source] = str(numbers)
    assert len(set(found.values())) == len(found) == 4
