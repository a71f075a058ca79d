"""The `hlsl` export, from its files alone: compiled by glslang, and run through wgpu."""

import json
from dataclasses import replace

import numpy as np
import pytest

import loopwright as lw
from loopwright.codegen.shaders import Binding, Dispatch
from loopwright.ir.hardware.target import D3D11
from loopwright.measure.webgpu.device import Stage, shared_device
from support.adapters import need_adapter
from support.consumers import AWKWARD_NAMES
from support.launch_cases import awkwardly_named
from support.running import SEEDS, Machine
from support.shader_cases import CASES
from support.shader_runs import spirv

ADAPTER = need_adapter()


class Host(Machine):
    """Runs exported shaders as a user's program would, knowing only what the manifest says."""

    def __init__(self, schedule, folder, name=None, edit=lambda text: text):
        (path,) = (file for file in lw.export(schedule, "hlsl", folder, name=name) if file.suffix == ".json")
        self.manifest = json.loads(path.read_text())
        source = folder / self.manifest["source"]
        self.text = edit(source.read_text())
        self._device = shared_device(ADAPTER)
        self._compiled = self._device.compile(list(map(self._stage, self.manifest["dispatches"])))

    def _stage(self, dispatch):
        bindings = [Binding(int(b["register"][1:]), b["buffer"], b["register"][0] == "u") for b in dispatch["bindings"]]
        entry, workgroups = dispatch["entry"], dispatch["workgroups"]
        return Stage(spirv(self.text, entry), Dispatch(entry, workgroups, dispatch["threads"], 0, bindings))

    def run(self, kernel, *arrays):
        buffers, given = self.manifest["buffers"], iter(arrays)
        contents = [
            next(given).tobytes() if b["role"] == "input" else bytes.fromhex(b.get("contents", "")) for b in buffers
        ]
        poisoned = [
            np.frombuffer(c.ljust(b["bytes"], b"\x7b"), np.uint8) for c, b in zip(contents, buffers, strict=True)
        ]
        regions = list(map(self._device.upload, poisoned))
        self._device.submit(self._compiled.bound(regions))
        results = zip(map(self._device.read, regions), buffers, strict=True)
        return tuple(
            np.frombuffer(data, lw.spec((), b["dtype"]).dtype.numpy, b["elements"])
            for data, b in results
            if b["role"] == "output"
        )


@pytest.mark.parametrize("seed", range(max(1, SEEDS // 50)))
@pytest.mark.parametrize("name", CASES)
def test_the_files_give_numpys_result(name, seed, tmp_path):
    schedule = lw.Space(CASES[name], "d3d11").sample(seed)
    host = Host(schedule, tmp_path)
    host.check(schedule)
    for dispatch in host.manifest["dispatches"]:
        assert f"{dispatch['entry']}: Dispatch({', '.join(map(str, dispatch['workgroups']))})" in host.text
        assert all(f"register({binding['register']})" in host.text for binding in dispatch["bindings"])


def test_a_sabotaged_file_is_caught(tmp_path):
    schedule = lw.Schedule(lw.trace(lambda x: x.sum(axis=1), lw.spec((5, 150))), "d3d11")
    with pytest.raises(AssertionError, match="are wrong"):
        Host(schedule, tmp_path, edit=lambda text: text.replace("< 150u", "< 149u")).check(schedule)


def test_awkward_names_are_harmless(tmp_path):
    name = "".join(AWKWARD_NAMES)
    schedule = lw.Space(awkwardly_named().pipeline, replace(D3D11, name=name)).default.schedule
    host = Host(schedule, tmp_path, name)
    host.check(schedule)
    assert (host.text.isascii(), host.manifest["name"]) == (True, name)
