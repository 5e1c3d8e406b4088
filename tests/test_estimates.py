from collections import Counter

import pytest

from glyph_encoder.benchmarks.jobs.estimates import Gpu, seconds
from glyph_encoder.benchmarks.jobs.simulation import Job
from glyph_encoder.benchmarks.meter import Counts, Kernel

GPU = Gpu("any", bytes=100e9, narrow_flops=1e12, fp32_flops=1e12)


def test_work_overlaps_inside_a_node_but_not_between_two():
    generate = Counts(Counter({Kernel(10**9): 100}), uploaded=44 * 10**9, launching_seconds=1.5)
    encode = Counts(Counter({Kernel(0, 3 * 10**12): 1}), launching_seconds=1, other_seconds=0.25)
    job = Job([generate, encode], Counts(uploaded=11 * 10**9))
    assert seconds(job, GPU) == pytest.approx(2 + 3.25 + 0.5)
    assert seconds(job, GPU, is_cold=True) == pytest.approx(44 / 3 + 3.25 + 0.5)
