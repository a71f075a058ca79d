"""Searches that share a card take turns on it."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import loopwright as lw
from loopwright.measure.workers import card_lock
from loopwright.measure.workers.bench_worker import BenchWorker
from support.benches import ClockBench, toy_card

PIPELINE = lw.trace(lambda x: x * 2, lw.spec(61))


def test_two_workers_of_one_card_never_measure_at_once():
    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        workers = [stack.enter_context(closing(BenchWorker(toy_card(), ClockBench))) for _ in range(2)]
        for worker in workers:
            worker.measure(PIPELINE, None, 0)
        first, second = sorted(threads.map(lambda worker: worker.measure(PIPELINE, None, 0).samples_us, workers))
    assert first[1] <= second[0]


def test_a_holder_that_never_lets_go_is_waited_for_once(monkeypatch, caplog):
    monkeypatch.setattr(card_lock, "MOST_WAIT_SECONDS", 0.2)
    waiting = card_lock.CardLock(toy_card(7))
    with card_lock.CardLock(toy_card(7)).acquire():
        for _ in range(3):
            waiting.acquire().close()
    assert caplog.text.count("another search has held the GPU") == 1
