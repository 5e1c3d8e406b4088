"""Generate Text, by ComfyUI's own encoder or on our weights, as placement decides."""

import contextlib
import re
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import comfy.model_management as management
from torch import Tensor

from ...text_encoders.engine.placing import failure_of
from ...text_encoders.engine.status import Status
from ...text_encoders.placement import Generation, fell_back, foresee
from ...text_encoders.prompt.notices import Notice
from . import builtin
from .devices.gpu import ComfyGpuRunner
from .devices.host import ComfyHost
from .encoder import Call

_NOT_FOR_EACH_TOKEN = re.compile(r"(^|\.)(visual|(vision|audio)_\w+|\w+_project(or|ion))(\.|$)")


def generate(clip: Any, call: Call, write: Callable[[Any], Any]) -> Any:
    """`write` takes the CLIP that is to do it."""
    encoder, host = call.encoder, ComfyHost(call.encoder)
    text = _facts(clip, host)
    placement = foresee(host.device_option, host.gpu is not None, (), text)
    if placement.mode == "comfyui":
        assert host.gpu is not None
        started = time.perf_counter()
        try:
            ids = builtin.generate(clip, write)
        except Exception as error:
            is_full = ComfyGpuRunner.is_out_of_memory(error)
            if (failure := failure_of(placement, error, host.gpu, is_full)) is None:
                raise
            text = replace(text, failure=failure)
        else:
            words = "Generated: {tokens} tokens, {rate} tokens a second, counting the prompt."
            rate = f"{len(ids) / (time.perf_counter() - started):.1f}"
            speed = Notice("generation_whole", words, tokens=len(ids), rate=rate)
            call.statuses.append(Status(placement=placement, generation=speed))
            return ids
        with contextlib.suppress(RuntimeError):  # after some errors every call raises
            builtin.leave_gpu(encoder)
        after = foresee(host.device_option, True, (), text)
        call.statuses.append(Status(notices=(fell_back(after),)))
    clip.patcher.make_current()
    with replace(call, generation=text).entered(), clip.patcher.injected():
        ids = write(clip)
    if text.failure and text.failure.cause:  # so it was the GPU's fault
        encoder.builtin_failure = text.failure
    return ids


def _facts(clip: Any, host: ComfyHost) -> Generation:
    encoder, room = clip.encoder, 0
    matrices = [it for name, it in encoder.matrices.items() if not _NOT_FOR_EACH_TOKEN.search(name)]
    if host.gpu is not None:
        room = management.get_total_memory(host.gpu) - management.minimum_inference_memory()
    is_suited = builtin.can_generate(clip, host.gpu)
    return Generation(
        weight_bytes=sum(part.nbytes for each in matrices for part in each.parts),
        card_bytes=max(0, int(room)),
        suits_comfyui=is_suited,
        needs_preparing=any(each.data.itemsize == 1 for each in matrices)
        or (host.gpu is not None and not is_suited and _has_patch_to_merge(clip)),
        failure=encoder.builtin_failure,
    )


def _has_patch_to_merge(clip: Any) -> bool:
    """Such as a LoHa, which only the CPU's runner merges once for a text."""
    patches = clip.patcher.overlay().patches.items()
    return any(
        len(weight.shape) == 2 and patch.low_rank(weight.shape, Tensor.cpu) is None
        for weight, patch in patches
    )
