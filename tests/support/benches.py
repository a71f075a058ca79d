"""Stand-ins for the GPU."""

import os
import time
from collections import Counter

from loopwright.ir.hardware.target import TARGETS
from loopwright.measure.outcome import Outcome, Status
from loopwright.measure.runtime.device import Card


def toy_card(number=0, target="h100"):
    return Card(f"toy {target}", "no driver", 1 << 36, TARGETS[target], f"uuid {number}", str(number))


def card_of_this_worker():
    """What a Dask worker sees: TOY_CARD is its number and its target."""
    return toy_card(*os.environ["TOY_CARD"].split()) if "TOY_CARD" in os.environ else None


class ToyBench:
    """Its times are a made-up function of the launch, fastest with 1,024 threads."""

    def __init__(self, pipeline):
        self.pipeline = pipeline

    def measure(self, binary, slow_us):
        calls = binary.interface.calls
        return Outcome(Status.OK, (10.0 * len(calls) + (1024 - calls[0].threads) / 32,) * 3)

    def race(self, binaries):
        return [self.measure(binary, 0) for binary in binaries]

    def close(self):
        pass


class FragileBench(ToyBench):
    """The size of a block says how it fails."""

    def measure(self, binary, slow_us):
        threads = binary.interface.calls[0].threads
        if threads == 32:
            os.abort()
        if threads == 64:
            time.sleep(600)
        if threads == 96:
            raise RuntimeError("an illegal memory access was encountered")
        return super().measure(binary, slow_us)


class TiringBench(ToyBench):
    """Its fourth kernel never ends."""

    count = 0

    def measure(self, binary, slow_us):
        self.count += 1
        if self.count == 4:
            print("stuck", flush=True)
            time.sleep(600)
        return super().measure(binary, slow_us)


class ClockBench(ToyBench):
    """Its samples are the times at which it began and ended."""

    def measure(self, binary, slow_us):
        began = time.time()
        time.sleep(0.3)
        return Outcome(Status.OK, (began, time.time()))


class WrongBench(ToyBench):
    def measure(self, binary, slow_us):
        return Outcome(Status.WRONG, message="1 of 8 elements is wrong")


class InProcess:
    """Cores with no processes to start."""

    processes = 1

    def map(self, function, items, lost):
        return (function(item) for item in items)

    def close(self):
        pass


class ToyGpu:
    """A bench with no process around it. It counts its kernels."""

    def __init__(self, bench=ToyBench, card=None):
        self.card, self.bench, self.measured = card or toy_card(), bench, Counter()

    def measure(self, pipeline, binary, slow_us):
        self.measured[pipeline.name] += 1
        return self.bench(pipeline).measure(binary, slow_us)

    def race(self, pipeline, binaries):
        return self.bench(pipeline).race(binaries)

    def prepare(self, pipeline):
        pass

    release = prepare
