"""Runs a forward of ours in place of ComfyUI's decoder or T5, for each call that it understands."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import comfy.sd1_clip
from torch import Tensor, nn

from ....text_encoders.buffers import CPU
from ....text_encoders.engine.status import Status
from ....text_encoders.families import Taps
from ....text_encoders.prompt.limits import check_rows
from ....text_encoders.prompt.notices import Notice
from ..encoder import Call, NotUnderstood
from .comfyui import RunnerReader
from .methods import is_taken_over, modules_of, original, replacing, take_over
from .pictures import with_checked_pictures

Compute = Callable[[Sequence[Any], Taps], list[Tensor]]
_READ_NO_STATE = ("shared", "visual", "vision_model", "multi_modal_projector")
STAYS_ON_DEVICE = "glyph_stays_on_device"  # set on a wrapper by a caller of ours
States = tuple[Tensor | None, Tensor | None]  # the last and the intermediate, where they are read


@dataclass(frozen=True)
class Needs:
    """What the caller will read of the result. A caller unknown may read all."""

    last: bool = True
    intermediate: bool = True
    padding: bool = True
    common_rows: int = 0  # those of its template
    stays_on_device: bool = False  # whether it takes the states wherever they were computed


def runs_comfyuis_forward(reason: object) -> str:
    text = "ComfyUI's own code computes it, with Glyph Encoder's weights, since {reason}."
    return Notice("comfyui_forward", text, reason=str(reason))


def check_call(kind: str, rows: Tensor, mask: Tensor | None, others: dict[str, object]) -> None:
    if unknown := [name for name, value in others.items() if value is not None]:
        raise NotUnderstood(f"its {kind} was given the argument {unknown[0]}")
    check_rows(rows.shape[1])
    if mask is not None and mask.shape != rows.shape[:2]:
        raise NotUnderstood(f"its {kind} was given a mask of {list(mask.shape)}")


def ours_or_comfyuis(
    reader: RunnerReader, prefix: str, stack: nn.Module, ours: Callable[[], Any], theirs: Any
) -> Any:
    """The only place where a call falls back, and only for what is not understood."""
    if reader.runner is None:
        try:
            _check_unchanged(stack, prefix, reader.encoder.patcher)
            return ours()
        except NotUnderstood as reason:
            if call := Call.on(reader.encoder):
                call.statuses.append(Status(notices=(runs_comfyuis_forward(reason),)))
    return theirs()


class QuickForward:
    """For one of ComfyUI's wrappers, and the stack of blocks that is inside its transformer."""

    def __init__(
        self,
        reader: RunnerReader,
        prefix: str,
        forward: Callable[..., States],
        template: Sequence[object] = (),
        token_pixels: int = 0,
    ) -> None:
        """`forward` takes the stack, the `Needs`, and then ComfyUI's arguments."""
        self._reader, self._prefix, self._forward = reader, prefix, forward
        self._template, self._token_pixels = list(template), token_pixels
        self._name = prefix.split(".")[-2]

    def install(self, wrapper: Any) -> None:
        take_over(wrapper, "forward", self._wrapper_forward)
        stack = getattr(wrapper.transformer, self._name)
        take_over(stack, "forward", functools.partial(self._stack_forward, Needs()))

    def _wrapper_forward(self, wrapper: Any, sequences: Any, *given: Any, **named: Any) -> Any:
        if self._token_pixels:
            sequences = [with_checked_pictures(each, self._token_pixels) for each in sequences]
        stack, needs = getattr(wrapper.transformer, self._name), self._needs(wrapper, sequences)
        # What the wrapper adds is small, and a cache hit should move nothing.
        is_ours = Call.on(self._reader.encoder) is not None and self._reader.runner is None
        with (
            replacing(wrapper, "execution_device", CPU if is_ours else wrapper.execution_device),
            replacing(stack, "forward", self._told(stack, needs)),
        ):
            return original(wrapper, "forward")(sequences, *given, **named)

    def _told(self, stack: nn.Module, needs: Needs) -> Callable[..., Any]:
        """The stack's forward for a caller with these needs, unless another pack has wrapped it."""
        if not is_taken_over(stack, "forward"):
            return stack.forward
        return functools.partial(self._stack_forward, needs, stack)

    def _needs(self, wrapper: Any, sequences: Any) -> Needs:
        if type(wrapper).forward is not comfy.sd1_clip.SDClipModel.forward:
            return Needs()
        is_last, start = wrapper.layer == "last", sequences[0][: len(self._template)]
        is_usual = all(isinstance(each, int) for each in start) and start == self._template
        common = len(start) * is_usual
        if dict(wrapper.transformer.named_children()).keys() - {self._name, *_READ_NO_STATE}:
            return Needs(common_rows=common)  # a module beside the blocks may read anything
        stays = vars(wrapper).get(STAYS_ON_DEVICE, False) and not wrapper.zero_out_masked
        return Needs(is_last, not is_last, not wrapper.zero_out_masked, common, stays)

    def _stack_forward(self, needs: Needs, stack: nn.Module, /, *given: Any, **named: Any) -> Any:
        reader, prefix, theirs = self._reader, self._prefix, original(stack, "forward")
        return ours_or_comfyuis(
            reader,
            prefix,
            stack,
            lambda: self._forward(stack, needs, *given, **named),
            lambda: reader.run(prefix, stack, theirs, *given, **named),
        )


def _check_unchanged(stack: nn.Module, prefix: str, patcher: Any) -> None:
    """Our forward would pass by another pack's code, such as a bypass LoRA's."""
    layers = modules_of(stack)[1:]
    if any(key.startswith(prefix) for key in patcher.object_patches) or any(
        each._forward_hooks
        or each._forward_pre_hooks
        or getattr(each.forward, "__func__", None) is not type(each).forward
        for each in layers
    ):
        raise NotUnderstood("another node has put code into its layers")
