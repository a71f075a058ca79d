"""The benchmarks' peers compute what the catalogue's NumPy functions do, and the tables count every peer."""

from dataclasses import replace

import numpy as np
import pytest
from attention_variants import VARIANTS

import loopwright as lw
from loopwright.datasets.workloads.attention import WINDOW
from loopwright.datasets.workloads.catalogue import CATALOGUE, LAYERS, PROGRAMS
from support.running import as_tuple
from support.small_layers import SMALL_INPUTS

torch = pytest.importorskip("torch")

import attention  # noqa: E402
import cases  # noqa: E402
import layer_peers  # noqa: E402
import peers  # noqa: E402
import program_peers  # noqa: E402
import run  # noqa: E402
import table  # noqa: E402

FLOAT32_ERROR, BFLOAT16_ERROR = 1e-5, 1e-2


def float32_inputs(name):
    """Return small inputs in float32, so that a peer with a slightly different formula cannot hide in rounding."""
    name = "window_attention" if name in VARIANTS else name
    specs = [lw.spec(spec.shape) if spec.dtype.is_float else spec for spec in SMALL_INPUTS[name]]
    if name == "window_attention":
        specs = [replace(spec, shape=(1, 1, WINDOW + 40, 16)) for spec in specs]
    torch.manual_seed(0)
    return peers.draw(name, specs, "cpu")


def assert_close(outputs, expected, most_error):
    outputs = as_tuple(outputs)
    expected = tuple(torch.from_numpy(np.asarray(each, np.float64)) for each in as_tuple(expected))
    assert [each.shape for each in outputs] == [each.shape for each in expected]
    assert run.relative_error(outputs, expected) < most_error


@pytest.mark.parametrize("name", LAYERS)
def test_a_layers_peer_and_its_traced_pipeline_compute_its_numpy_function(name):
    inputs, function = float32_inputs(name), LAYERS[name].function
    arrays = [x.numpy() for x in inputs]
    expected, most_error = function(*arrays), BFLOAT16_ERROR if name == "fp8_blocks" else FLOAT32_ERROR
    assert_close(layer_peers.PEERS[name](*inputs), expected, most_error)
    traced = as_tuple(lw.trace(function, *arrays).reference(*arrays))
    assert_close(tuple(torch.from_numpy(each.copy()) for each in traced), expected, most_error)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layers_peer_returns_the_same_types(name):
    outputs = as_tuple(layer_peers.PEERS[name](*peers.draw(name, SMALL_INPUTS[name], "cpu")))
    specs = lw.trace(LAYERS[name].function, *SMALL_INPUTS[name]).output_specs
    assert [output.dtype for output in outputs] == [getattr(torch, spec.dtype.name) for spec in specs]


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    ("name", "label"),
    [(name, label) for name, rivals in layer_peers.RIVALS.items() for label in rivals.keys() - {"cudnn", "cublas"}],
)
def test_a_rival_that_runs_on_a_cpu_computes_its_cases_numpy_function(name, label, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    inputs = float32_inputs("encoder_attention" if name == "attention" else name)
    prepared = layer_peers.RIVALS[name][label](*inputs)
    expected = cases.CASES[name].function(*(x.numpy() for x in inputs))
    assert_close(prepared.arrange(prepared.call()), expected, FLOAT32_ERROR)


def test_a_rival_that_cannot_run_is_reported_and_the_others_are_kept():
    inputs = float32_inputs("causal_attention")
    reference = layer_peers.PEERS["causal_attention"](*inputs)
    calls, errors, failures = run.prepared_rivals("causal_attention", [inputs, inputs], reference)
    assert (list(calls), len(calls["flash2"]), list(failures)) == (["flash2"], 2, ["cudnn"])
    assert errors["flash2"] < FLOAT32_ERROR


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_programs_peer_computes_what_its_pipeline_does_in_the_same_types(name, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    torch.manual_seed(0)
    narrow = PROGRAMS[name].traced(SMALL_INPUTS[name])
    inputs = peers.draw(name, list(narrow.inputs.values()), "cpu")
    results = run.results_of(peers.variants(name, inputs)["eager"], inputs, narrow)
    assert [x.dtype for x in results] == [getattr(torch, spec.dtype.name) for spec in narrow.output_specs]
    assert [x.stride() for x in inputs if not x.is_contiguous()] == [s.strides for s in SMALL_INPUTS[name] if s.strides]

    specs = [lw.spec(spec.shape, "f32", spec.strides) if spec.dtype.is_float else spec for spec in SMALL_INPUTS[name]]
    wide = PROGRAMS[name].traced(specs)
    inputs = peers.draw(name, list(wide.inputs.values()), "cpu")
    expected = wide.reference(*(x.numpy() for x in inputs))
    for function in peers.variants(name, inputs).values():
        assert_close(run.results_of(function, inputs, wide), expected, FLOAT32_ERROR)


@pytest.mark.parametrize("name", cases.SKEWED)
def test_a_skewed_input_sends_most_terms_to_one_destination(name):
    inputs = peers.draw(name, SMALL_INPUTS[name], "cpu")
    assert inputs[-1].bincount().max() < len(inputs[-1]) / 4
    program_peers.skew(name, inputs)
    assert inputs[-1].bincount().max() > len(inputs[-1]) / 2


def test_a_function_whose_last_bit_varies_does_not_count_as_repeatable():
    pipeline, zeros = lw.trace(lambda x: x + 1, lw.spec(3)), iter([0.0, 0.0, 0.0, 0.0, -0.0])
    assert run.repeats_its_bits(lambda x: x + 1, [torch.ones(3)], pipeline)
    assert not run.repeats_its_bits(lambda x: x * next(zeros), [torch.ones(3)], pipeline)


def test_the_three_sets_and_the_applications_divide_the_catalogue():
    first, second, third, applications = map(cases.cases_named, ("yardstick", "layers", "programs", "application"))
    assert (len(first), first + second + third + applications) == (33, list(CATALOGUE))
    assert all(cases.CASES[name] is case for name, case in CATALOGUE.items())
    assert cases.cases_named("attention") == ["attention"]
    assert cases.cases_named("norm") == ["layernorm_backward", "batchnorm_relu"]


def test_the_best_peer_may_be_a_rival_but_never_the_copy():
    times = {"loopwright": 10.0, "eager": 40.0, "compile": 30.0, "flash2": 20.0, "copy": 5.0}
    case = {"rivals": {label: {"time_us": us} for label, us in times.items()}, "failed_rivals": {"cudnn": "why"}}
    assert table.speed_over_peers(case) == 2
    assert table.rivals_cell(case) == "FlashAttention-2 20.0; cuDNN failed"
    assert {label for rivals in layer_peers.RIVALS.values() for label in rivals} == set(table.RIVALS)


def by_reference(schedule):
    """Stand in for a kernel: the pipeline's reference, rounded to the types of its outputs."""
    pipeline = schedule.pipeline

    def call(*inputs):
        results = as_tuple(pipeline.reference(*((x.double() if x.is_floating_point() else x).numpy() for x in inputs)))
        pairs = zip(results, pipeline.output_specs, strict=True)
        return pipeline.pack([torch.from_numpy(x.copy()).to(getattr(torch, spec.dtype.name)) for x, spec in pairs])

    return call


@pytest.mark.parametrize(
    ("case", "sizes", "labels"),
    [
        ("backward", [(2, 2, 48, 16)], ["Loopwright", "FlashAttention-2"]),
        ("long", [(1, 3, 300, 16)], ["Loopwright", "FlashAttention-2"]),
        ("live_keys", [[(2, 4, 1, 16), (2, 2, 64, 16), (2, 2, 64, 16)], 8], ["8 live keys", "64 live keys"]),
    ],
)
def test_each_side_of_an_attention_case_is_close_to_its_float64_result(case, sizes, labels):
    def time_us(calls):
        return [1.0 + n for n, call in enumerate(calls) if call() is not None]

    torch.manual_seed(0)
    bench = attention.Bench("cpu", lambda pipeline: lw.Schedule(pipeline, "h100"), by_reference, time_us)
    entries = attention.CASES[case](bench, *sizes)
    assert list(entries) == labels
    assert all(0 < entry.error < BFLOAT16_ERROR for entry in entries.values())
    assert [row[2] for row in attention.rows_of(bench, entries)[1:]] == ["**1.000**", "**2.000**"]
