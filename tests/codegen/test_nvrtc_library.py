"""Which NVRTC is used, and the releases that the package admits."""

import importlib.metadata
import json
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import loopwright as lw
from loopwright.cli.doctor import doctor
from loopwright.codegen.cuda import nvrtc, nvrtc_library
from loopwright.support.errors import CompileError
from support.consumers import need_program

NVRTC_12 = """
int nvrtcVersion(int* major, int* minor) { return *major = 12, *minor = 8, 0; }
int nvrtcGetNumSupportedArchs(int* count) { return *count = 1, 0; }
int nvrtcGetSupportedArchs(int* capabilities) { return *capabilities = 90, 0; }
int nvrtcCreateProgram() { return 11; }
int nvrtcCompileProgram() { return 5; }
const char* nvrtcGetErrorString() { return "an error of NVRTC 12"; }
"""
BESIDE_NVRTC_12 = """
import ctypes, sys
ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)  # as PyTorch loads it
from loopwright.codegen.cuda.nvrtc import compile_cuda, compiler_version
print(compiler_version(), compile_cuda("__global__ void empty() {}", "sm_90", reuse=False).cubin[1:4].decode())
"""


@pytest.fixture(scope="module")
def nvrtc_12(tmp_path_factory):
    library = tmp_path_factory.mktemp("cuda12") / "libnvrtc.so.12"
    command = [need_program("cc", "gcc", "clang"), "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library]
    subprocess.run([*command, "-xc", "-"], input=NVRTC_12, text=True, check=True)
    return library


def test_the_wheels_nvrtc_compiles_after_another_has_been_loaded(nvrtc_12):
    printed = subprocess.check_output([sys.executable, "-c", BESIDE_NVRTC_12, nvrtc_12], text=True)
    assert printed.split() == ["nvrtc", importlib.metadata.version("nvidia-cuda-nvrtc"), "ELF"]


def test_with_no_wheel_an_nvrtc_of_cuda_12_is_refused_by_its_path(nvrtc_12, monkeypatch):
    monkeypatch.setattr(nvrtc_library, "_IN_WHEEL", "no such file")
    monkeypatch.setattr(nvrtc_library, "_outside_wheels", lambda: nvrtc_12)
    with pytest.raises(lw.Error, match=r"NVRTC 13 is needed, but .*libnvrtc\.so\.12 is release 12; pip install"):
        nvrtc_library.load_nvrtc.__wrapped__()


def test_doctor_names_the_nvrtc_and_fails_it_if_it_cannot_compile(monkeypatch, capsys):
    def report():
        doctor(as_json=True)
        return json.loads(capsys.readouterr().out)["nvrtc"]

    for part in ("_emulator", "_cupy", "_wgpu", "_dask"):
        monkeypatch.setattr(sys.modules[doctor.__module__], part, str)
    path, found = str(nvrtc_library.load_nvrtc().path), report()
    assert (found["ok"], found["detail"].startswith(f"{nvrtc.compiler_version()} at {path}")) == (True, True)

    def refuse(*_):
        raise CompileError("no builtins")

    monkeypatch.setattr(nvrtc, "_run", refuse)
    found = report()
    assert (found["ok"], path in found["detail"], "no builtins" in found["detail"]) == (False, True, True)


@pytest.mark.parametrize(
    ("name", "admitted", "refused"),
    [
        (
            "nvidia-cuda-nvrtc",
            ["13.0.48", "13.0.88", "13.2.86"],
            ["14.0"],
        ),  # PyTorch 2.15 pins 13.2
        ("nvidia-cuda-runtime", ["13.0.96", "13.2.86"], ["14.0"]),
        ("typer", ["0.16.0"], ["0.15.0", "0.15.3"]),  # whose --help crashes with click 8.2
    ],
)
def test_the_requirements_admit_the_releases_that_work(name, admitted, refused):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    (requirement,) = (each for each in map(Requirement, project["dependencies"]) if each.name == name)
    assert list(requirement.specifier.filter(admitted + refused)) == admitted
