"""Generate Text. ComfyUI's own loop samples and stops, and we compute what it asks of a decoder."""

import contextlib
import copy
import inspect
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ....text_encoders.engine.decoder import DecoderEngine
from ....text_encoders.engine.request import Request
from ....text_encoders.engine.writing import Job, Stopwatch, Text, WritingEngine
from ....text_encoders.errors import GlyphEncoderError, PromptError, WeightFileError
from ....text_encoders.families import QWEN25_VL
from ....text_encoders.models.runner import Advance
from ....text_encoders.models.spans import DeepStack
from ....text_encoders.prompt.limits import MAX_ROWS
from ..devices.host import ComfyHost
from ..encoder import Call, LoadedEncoder, NotUnderstood
from ..tokens.tokenizer import TokenPairs
from .comfyui import RunnerReader
from .comfyui_generation import ComfyGenerator
from .methods import take_over
from .pictures import with_checked_pictures
from .stack import check_call, ours_or_comfyuis

_PLAIN_HEADS = ("BaseGenerate.logits", "BaseQwen3.logits")  # which do nothing but multiply


def check_can_write(model: nn.Module, encoder: LoadedEncoder) -> None:
    """Refuses a model for which ComfyUI has no loop or no stop tokens."""
    if not hasattr(model, "generate"):  # ours, for a model that this ComfyUI lacks, or for Hunyuan
        families = [each.family for each in encoder.prefixes]
        can_write = any(each.is_decoder and each.name != QWEN25_VL.name for each in families)
        can_write &= encoder.has_rules
    else:
        decoders = (
            getattr(it, "model", None) for it in model.modules() if hasattr(type(it), "logits")
        )
        can_write = any(hasattr(getattr(it, "config", None), "stop_tokens") for it in decoders)
    if not can_write:
        raise GlyphEncoderError(
            f"ComfyUI cannot write text with {encoder.files[0].title}, whichever loader loads it. "
            "Give Generate Text the CLIP of another model, such as Qwen3-4B."
        )


class Generator:
    """Takes the place of the `generate` of ComfyUI's transformer, whose keys have the `prefix`."""

    def __init__(
        self, reader: RunnerReader, prefix: str, transformer: Any, encoder: DecoderEngine
    ) -> None:
        self._reader, self._prefix, decoder = reader, prefix, transformer.model
        self._kind, self._config = type(transformer), decoder.config
        self.weights = encoder.weights
        head = getattr(decoder, "lm_head", decoder.embed_tokens).weight.stored
        head = (
            self.weights.unbuilt.get("lm_head.weight", head) if not self._config.lm_head else head
        )
        is_whole = self._config.final_norm and encoder.model.norm is not None
        self._fallback = ComfyGenerator(reader, prefix)
        self._engine = WritingEngine(encoder, head) if head and is_whole else None
        if hasattr(transformer, "generate"):
            take_over(transformer, "generate", self._generate)

    def checked(self, tokens: TokenPairs, most_tokens: int) -> TokenPairs:
        """Refuses what cannot be written, before anything is loaded or computed."""
        if self._engine is None:
            raise WeightFileError(
                f"{self.weights.name} has no output head, so it can encode prompts but not write "
                "text. Give Generate Text the CLIP of a whole model, such as Qwen3-VL-4B."
            )

        def checked(section: Sequence[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
            self._check_length(len(section), most_tokens)
            if not (pixels := self.weights.family.token_pixels):  # Gemma's are all of one size
                return list(section)
            items = with_checked_pictures([item for item, *_ in section], pixels)
            return [(item, *pair[1:]) for item, pair in zip(items, section, strict=True)]

        if isinstance(tokens, list):  # as Gemma 3 12B gives them, outside LTX
            return list(map(checked, tokens))
        # Not all are sections: Qwen-Image 2.1 adds "keep_vision".
        return {k: list(map(checked, v)) if isinstance(v, list) else v for k, v in tokens.items()}

    def _generate(self, transformer: Any, /, *given: Any, **named: Any) -> Any:
        return ours_or_comfyuis(
            self._reader,
            f"{self._prefix}model.",
            transformer.model,
            lambda: self._write(copy.copy(transformer), *given, **named),
            lambda: self._fallback.generate(transformer, *given, **named),
        )

    def _write(self, shell: Any, /, *arguments: Any, **options: Any) -> list[int]:
        call = inspect.signature(self._kind.generate).bind(shell, *arguments, **options)
        call.apply_defaults()
        given, decoder = call.arguments, shell.model
        given["execution_dtype"] = torch.float32  # of the embeddings. A runner has its own type
        if self._engine is None or self._kind.logits.__qualname__ not in _PLAIN_HEADS:
            raise NotUnderstood("its output head is of an unknown kind")
        rows, most_tokens = given["embeds"].shape[-2], given["max_length"]
        self._check_length(rows, most_tokens)
        encoder, watch = self._reader.encoder, Stopwatch(rows)

        def choose(text: Text) -> list[int]:
            steps = _Steps(decoder, text, watch)
            vars(shell).update(model=steps, logits=steps.logits, init_kv_cache=lambda *_: [])
            # The table of tokens is read through that runner too.
            with replace(Call.on(encoder) or Call(encoder), runner=text.stepper).entered():
                ids: list[int] = self._kind.generate(*call.args, **call.kwargs)
            return ids

        host = _Host(encoder)
        ids, status = self._engine.write(Job(rows, max(most_tokens, 0), choose), host)
        host.record(replace(status, generation=watch.notice(len(ids))))
        return ids.tolist()

    def _check_length(self, rows: int, most_tokens: int) -> None:
        limit = min(getattr(self._config, "max_position_embeddings", MAX_ROWS), MAX_ROWS)
        if rows + most_tokens > limit:
            raise PromptError(
                f"The prompt's {rows:,} tokens and a max_length of {most_tokens:,} are more than "
                f"this model's limit of {limit:,}. Lower max_length, or shorten the prompt."
            )


class _Steps:
    """The decoder as ComfyUI's loop sees it, during one text."""

    graph_dynamic_vbar_blocks = False  # it has no layers to record in a CUDA graph

    def __init__(self, decoder: Any, text: Text, watch: Stopwatch) -> None:
        self.config, self.embed_tokens = decoder.config, decoder.embed_tokens
        self._text, self._watch = text, watch

    def forward(
        self,
        x: None,
        *,
        embeds: Tensor,
        past_key_values: object,
        position_ids: Tensor | None = None,
        deepstack_embeds: Sequence[Tensor] | None = None,
        visual_pos_masks: Tensor | None = None,
        embeds_info: object = None,
        input_ids: object = None,
        **others: object,
    ) -> tuple[Tensor, None, object]:
        """Only the last row's state, [1, 1, width]."""
        check_call("decoder", embeds, None, others)
        rows, text, self._device = embeds[0].float().cpu(), self._text, embeds.device
        if len(embeds) > 1 or (text.length and len(rows) > 1):
            raise NotUnderstood("its decoder was asked for several tokens at once")
        positions = None if position_ids is None else position_ids.cpu().long().expand(3, -1)
        if text.length:
            return text.step(rows, positions)[None], None, past_key_values
        deepstack = None
        if deepstack_embeds and visual_pos_masks is not None:
            places = visual_pos_masks[0].cpu().nonzero()[:, 0]
            deepstack = DeepStack(places, torch.stack(list(deepstack_embeds)).float().cpu())
        state = text.prefill(Request(rows, positions, None, deepstack))
        self._watch.end_prompt(text.reused)
        return state[None], None, past_key_values

    def logits(self, x: Tensor) -> Tensor:
        return self._text.logits(x[:, -1]).to(self._device)[None]


class _Host(ComfyHost):
    @contextlib.contextmanager
    def progress(self, total: int, label: str | None = None) -> Iterator[Advance]:
        """ComfyUI's loop counts the tokens, so a block only looks for a cancel."""
        with super().progress(total, label) as advance:
            yield advance if label else lambda steps: advance(0)
