"""Scans scheduled by hand."""

import pytest

import loopwright as lw

START = lw.Schedule(lw.trace(lambda x: x.cumsum(axis=1), lw.spec((2, 9001))))


def cut(*parts, schedule=START):
    for name, extent in parts:
        schedule = schedule.split("cumsum", "j", extent, name)
    return schedule


SCHEDULES = {
    "lanes": cut(("lane", 32)).bind("cumsum", "lane", "lane"),
    "warps with no lanes": cut(("run", 5), ("warp", 3)).bind("cumsum", "warp", "warp"),
    "three levels of blocks": cut(("run", 70)).bind("cumsum", "j", "block"),
    "blocks, warps and lanes": cut(("vector", 2), ("lane", 8), ("run", 3), ("warp", 2))
    .bind("cumsum", "j", "block")
    .bind("cumsum", "warp", "warp")
    .bind("cumsum", "lane", "lane")
    .vectorize("cumsum", "vector"),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_each_owner_carries_the_scan(machine, name):
    machine.check(SCHEDULES[name])


def test_a_scan_across_blocks_reads_its_input_in_one_launch():
    clear, scan = SCHEDULES["blocks, warps and lanes"].plan.launches
    assert [buffer.role for buffer in clear.buffers] == ["mailbox"]
    assert scan.tickets in clear.buffers


@pytest.mark.parametrize(
    ("schedule", "cause"),
    [
        (cut(("run", 4)).reorder("cumsum", ["run", "j"]), "a sequential loop outside one with a longer stride"),
        (cut(("run", 4)).bind("cumsum", "run", "block"), "a sequential loop with a longer stride"),
        (cut(("a", 2), ("b", 2)).bind("cumsum", "a", "warp").bind("cumsum", "b", "lane"), "one each of block, warp"),
        (cut(("a", 2), ("b", 2)).bind("cumsum", "b", "lane").cache("cumsum", "x", "a"), "over loop 'a' twice"),
    ],
)
def test_a_scan_out_of_order_is_refused(schedule, cause):
    with pytest.raises(lw.Error, match=cause):
        lw.build(schedule)
