"""A row sum with one fault put into its text, to show that the checks can fail."""

import re

import loopwright as lw
from loopwright.codegen.cuda.printer import print_cuda
from loopwright.codegen.lower import lower

PIPELINE = lw.trace(lambda x: (x + 1).sum(axis=1), lw.spec((5, 150)))
FAULTS = {
    "none": ("__syncthreads", "__syncthreads"),
    "removed barrier": (r"__syncthreads\(\);", ""),
    "dropped tail": ("sum_k < 3", "sum_k < 2"),
    "unmasked tail": (r"if \([^\n]*< 150\)", "if (true)"),
    "unguarded load": (r"= [^\n]*< 150 \? (in_x[^\n]*) : 0;", r"= \1;"),
    "stray write": (r"out_sum\[sum_i\] = ([^\n]*)", r"out_sum[sum_i] = out_sum[sum_i / 4 + sum_i] = \1"),
    "missing write": (r"out_sum\[sum_i\] =", r"if (sum_i != 3) out_sum[sum_i] ="),
    "divergent barrier": (r"__syncthreads\(\);", "if (warp == 0) __syncthreads();"),
    "endless loop": (r"__syncthreads\(\);", "while (((volatile float*)in_x)[0] != 1e30f) {}"),
    "wild write": (r"out_sum\[sum_i\] =", "out_sum[sum_i + (1LL << 38)] ="),
}


def sabotaged(fault, target="h100"):
    """The source with that fault, and its interface."""
    schedule = lw.Schedule(PIPELINE, target).bind("sum", "i", "block")
    schedule = schedule.split("sum", "k", 32, "lane").split("sum", "k", 2, "warp")
    program = lower(schedule.rfactor("sum", "lane", "lane").rfactor("sum", "warp", "warp").plan)
    source, changes = re.subn(*FAULTS[fault], print_cuda(program))
    assert changes
    return source, program.interface
