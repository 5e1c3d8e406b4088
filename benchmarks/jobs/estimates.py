"""From counts to seconds, at stated rates. These are estimates: no card was timed."""

from typing import NamedTuple

import torch

from ..meter import Counts
from .simulation import Job

BUS_RATE = 22e9  # bytes a second, over PCIe 4.0 x16
DISK_RATE = 3e9  # of an NVMe drive on PCIe 3.0
LAUNCH_SECONDS = 25e-6


class Gpu(NamedTuple):
    """What it sustains each second."""

    name: str
    bytes: float
    narrow_flops: float  # in bf16 or fp16
    fp32_flops: float


GPUS = Gpu("3060", 300e9, 20e12, 8e12), Gpu("4090", 850e9, 130e12, 50e12)


def seconds(job: Job, gpu: Gpu, is_cold: bool = False) -> float:
    """`is_cold` means that the encoder has been pushed out of RAM."""
    return sum(_node_seconds(it, gpu, is_cold) for it in job.nodes) + job.returned.bus / BUS_RATE


def _node_seconds(node: Counts, gpu: Gpu, is_cold: bool) -> float:
    """On both sides the bus, the disk, the launches and the kernels are taken to overlap wholly."""
    disk = is_cold * node.uploaded / DISK_RATE
    launching = max(node.kernels * LAUNCH_SECONDS, node.launching_seconds)
    busy = max(disk, node.bus / BUS_RATE, launching, _kernel_seconds(node, gpu))
    return node.other_seconds + busy


def _kernel_seconds(counts: Counts, gpu: Gpu) -> float:
    total = 0.0
    for kernel, count in counts.launched.items():
        rate = gpu.fp32_flops if kernel.dtype == torch.float32 else gpu.narrow_flops
        total += count * max(kernel.traffic / gpu.bytes, kernel.flops / rate)
    return total
