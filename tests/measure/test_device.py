"""The target of a card that is present, from what its driver says."""

import pytest

import loopwright as lw
from loopwright.cost_model.roofline.bounds import roofline_us
from loopwright.ir.hardware.target import TARGETS
from loopwright.measure.runtime.device import target_of


def card(name, capability, shared_kib=100, threads=1536, blocks=24, **others):
    attributes = {
        "COMPUTE_CAPABILITY_MAJOR": capability // 10,
        "COMPUTE_CAPABILITY_MINOR": capability % 10,
        "MULTIPROCESSOR_COUNT": 16,
        "CLOCK_RATE": 1_300_000,
        "MEMORY_CLOCK_RATE": 3_200_000,
        "GLOBAL_MEMORY_BUS_WIDTH": 256,
        "L2_CACHE_SIZE": 4 << 20,
        "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": shared_kib << 10,
        "MAX_THREADS_PER_MULTIPROCESSOR": threads,
        "MAX_BLOCKS_PER_MULTIPROCESSOR": blocks,
        "SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO": 64,
    }
    return target_of(name, (attributes | others).__getitem__)


@pytest.mark.parametrize(
    ("name", "capability", "expected"),
    [
        ("NVIDIA H100 80GB HBM3", 90, "h100"),
        ("NVIDIA A100-SXM4-80GB", 80, "a100"),
        ("NVIDIA GeForce RTX 5090", 120, "rtx5090"),
        ("NVIDIA RTX A1000", 86, "rtxa1000"),
        ("NVIDIA L40S", 89, "l40s"),
    ],
)
def test_a_card_takes_a_known_name_only_with_its_architecture(name, capability, expected):
    assert card(name, capability).name == expected


@pytest.mark.parametrize(
    ("target", "start"),
    [
        (card("Orin", 87, 164, blocks=16), b"\x7fELF"),
        (card("NVIDIA B300", 103, 228, 2048, 32), b"\x7fELF"),
        (card("NVIDIA Thor", 110, 228), b"\x7fELF"),
        (card("NVIDIA GB10", 121), b"\x7fELF"),
        (card("A later one of a known family", 109, 228, 1024, 16), b"//\n// Generated"),
        (card("One of a later family", 130), b"//\n// Generated"),
    ],
    ids=lambda value: getattr(value, "architecture", ""),
)
def test_any_card_gets_machine_code_or_else_ptx(target, start):
    kernel = lw.build(lw.Space(lw.workloads.get("row_argmax"), target).default.schedule)
    assert kernel.cubin.startswith(start)
    assert 0 < kernel.registers <= 255


@pytest.mark.parametrize(
    ("name", "capability", "sms", "clock_mhz", "teraflops"),
    [
        ("NVIDIA L40S", 89, 142, 2520, 366),
        ("NVIDIA RTX A6000", 86, 84, 1800, 155),
        ("GeForce RTX 4080", 89, 76, 2505, 97),
    ],
)
def test_the_roofline_is_at_the_tensor_cores_peak(name, capability, sms, clock_mhz, teraflops):
    target = card(name, capability, MULTIPROCESSOR_COUNT=sms, CLOCK_RATE=1000 * clock_mhz, MEMORY_CLOCK_RATE=9_000_000)
    assert 2 * 8192**3 / roofline_us(lw.workloads.get("bf16_8192"), target) / 1e6 == pytest.approx(teraflops, rel=0.01)


def test_an_unreported_bandwidth_does_not_raise_the_roofline():
    assert card("NVIDIA GB10", 121).bandwidth_gbs == 204
    assert card("NVIDIA GB10", 121, MEMORY_CLOCK_RATE=0).bandwidth_gbs == TARGETS["h100"].bandwidth_gbs
