"""Campaigns in two halves: one machine draws and compiles kernels into a pack, and another runs them on its GPU.

Compiling takes most of a campaign's time, and needs no card. A pack is a pickle, so run only your own.
"""

import lzma
import pickle

from fuzz.campaign import Campaign
from fuzz.cases import judge_packed


class Packing(Campaign):
    """Writes the kernels of each program to a file, as one list."""

    def __init__(self, path, seeds, on_fault, family):
        super().__init__("packer", seeds, on_fault, family)
        self._path, self._kernels = path, {}

    def run(self, *limits):
        with lzma.open(self._path, "wb", preset=3) as self._file:
            super().run(*limits)

    def _try_seed(self, worker, seed):
        self._kernels[seed] = []
        super()._try_seed(worker, seed)
        with self._lock:
            pickle.dump((seed, self._kernels.pop(seed)), self._file)

    def _note(self, worker, case, verdict):
        if verdict.packed:
            self._kernels[case.seed].append((case, verdict.packed))
        return super()._note(worker, case, verdict)


class Unpacking(Campaign):
    """Runs the kernels of packs."""

    def __init__(self, paths, on_fault):
        self._kernels = {}
        super().__init__("gpu", self._read(paths), on_fault)

    def _read(self, paths):
        for path in paths:
            with lzma.open(path) as file:
                while file.peek(1):
                    seed, self._kernels[seed] = pickle.load(file)
                    yield seed

    def _try_seed(self, worker, seed):
        for case, packed in self._kernels.pop(seed):
            if self._note(worker, case, worker.call(judge_packed, packed, case.origin)).is_fault:
                return
