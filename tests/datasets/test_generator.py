import itertools
from collections import Counter

import pytest

import loopwright as lw
from loopwright.datasets.records.labels import FAMILIES, family
from loopwright.datasets.workloads.generator import KINDS, generate, resembles_a_case
from loopwright.ir.algebra.dtypes import DTYPES


def first(count, *arguments):
    return list(itertools.islice(generate(*arguments), count))


def test_a_seed_fixes_the_workloads():
    assert first(5, 1) == first(5, 1) != first(5, 2)
    assert {pipeline.name for pipeline in first(4, 0, ["softmax"])} == {"softmax"}


def test_every_kind_family_and_type_comes_up_with_odd_sizes_too():
    pipelines = first(400)
    inputs = [spec for pipeline in pipelines for spec in pipeline.inputs.values()]
    assert {pipeline.name for pipeline in pipelines} == set(KINDS)
    assert min(Counter(map(family, pipelines))[name] for name in FAMILIES) >= 30
    assert {spec.dtype.name for spec in inputs} == set(DTYPES)
    assert 0.1 < sum(any(extent % 2 for extent in spec.shape) for spec in inputs) / len(inputs) < 0.5


@pytest.mark.parametrize(
    ("case", "expected"),
    [("row_argmax", "reduction"), ("layernorm", "fused"), ("full_cumsum", "scan"), ("min_plus", "product")],
)
def test_the_catalogues_cases_are_recognised_and_have_families(case, expected):
    assert (resembles_a_case(lw.workloads.get(case)), family(lw.workloads.get(case))) == (True, expected)
