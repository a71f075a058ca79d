"""Stand-ins for the GPU, which run in a real worker process."""

import os
import time

from loopwright.measure.outcome import Outcome, Status


class ToyBench:
    """Its times are a made-up function of the launch, fastest with 1,024 threads."""

    def __init__(self, pipeline):
        self.pipeline = pipeline

    def measure(self, binary, slow_us):
        calls = binary.interface.calls
        return Outcome(Status.OK, (10.0 * len(calls) + (1024 - calls[0].threads) / 32,))

    def race(self, binaries):
        return [self.measure(binary, 0) for binary in binaries]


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


class WrongBench(ToyBench):
    def measure(self, binary, slow_us):
        return Outcome(Status.WRONG, message="1 of 8 elements is wrong")
