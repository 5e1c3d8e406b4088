"""Runs Qwen on as few rows as it may: never the template twice, and in `fast` only the edit."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .cache.keys import digest
from .cache.prefixes import PrefixStore
from .cache.store import DiskStore
from .encoding import Request
from .models.qwen import Prefix, Qwen, Span
from .prompt import IMAGE_TOKEN, Tokens, check_limits
from .runtime import Advance, Runtime

# At the published size a token takes 120 kB, so these hold 500 and 2,000 tokens.
_TEMPLATE_BYTES = 64_000_000
_RECENT_BYTES = 256_000_000


@dataclass(frozen=True)
class Pass:
    """The setting of one trip through the blocks."""

    runtime: Runtime
    device: torch.device
    layer: int | None
    context: str | None  # the key of all of this and of the weights; None allows no reuse
    advance: Advance


class QwenRunner:
    def __init__(self, model: Qwen, store: DiskStore | None, reuse_edits: bool) -> None:
        self.model = model
        self._store = store
        self._reuse_edits = reuse_edits
        self._templates = PrefixStore(_TEMPLATE_BYTES)
        self.recent = PrefixStore(_RECENT_BYTES)

    def forget(self) -> None:
        self._templates.clear()
        self.recent.clear()

    def run(self, requests: Sequence[Request], setting: Pass) -> list[Tensor]:
        """Each request's rows after its crop."""
        # A batch would flush the store with prompts that nobody is editing.
        if len(requests) == 1 and self._reuse_edits and setting.context and not requests[0].images:
            results = [self._run_edit(requests[0].tokens, setting, setting.context)]
        else:
            spans = [self._span(request, setting) for request in requests]
            results = self._forward(spans, setting)
        return [
            result.hidden[request.tokens.crop :]
            for request, result in zip(requests, results, strict=True)
        ]

    def _run_edit(self, tokens: Tokens, setting: Pass, context: str) -> Prefix:
        ids = tokens.qwen_ids
        prefix = self.recent.longest_shared(context, ids)
        if prefix is None or len(prefix) <= tokens.template_length:
            prefix = self._template(tokens, setting)
        elif len(prefix) == len(ids):
            return prefix
        keep = prefix is not None and prefix.size / len(prefix) * len(ids) <= _RECENT_BYTES
        span = self.model.text_span(ids, prefix, keep_keys=keep)
        [result] = self._forward([span], setting)
        if keep and result.hidden.isfinite().all():
            self.recent.put(context, ids, result)
        return result

    def _span(self, request: Request, setting: Pass) -> Span:
        ids = request.tokens.qwen_ids
        span = self.model.text_span(ids, self._template(request.tokens, setting), keep_keys=False)
        return _with_images(span, request, setting) if request.images else span

    def _template(self, tokens: Tokens, setting: Pass) -> Prefix | None:
        """The template has a pass of its own even the first time, so that bits never vary."""
        ids, context = tokens.qwen_ids[: tokens.template_length], setting.context
        if not ids:
            return None
        if context is None:
            return self._compute_template(ids, setting)
        if (prefix := self._templates.get(context, ids)) is not None:
            return prefix
        key = digest("template", context, ids)
        if self._store is not None and (stored := self._store.get(key)) is not None:
            prefix = Prefix(**stored)
        else:
            prefix = self._compute_template(ids, setting)
            if not prefix.hidden.isfinite().all():
                return prefix  # the result will be refused; keep nothing of it
            if self._store is not None:
                self._store.put(key, vars(prefix))
        self._templates.put(context, ids, prefix)
        return prefix

    def _compute_template(self, ids: Sequence[int], setting: Pass) -> Prefix:
        return self._forward([self.model.text_span(ids, None, keep_keys=True)], setting, steps=0)[0]

    def _forward(self, spans: Sequence[Span], setting: Pass, steps: int = 1) -> list[Prefix]:
        """Each block counts as `steps` of progress."""
        results: list[Prefix] = self.model(
            spans, setting.layer, setting.device, lambda: setting.advance(steps)
        )
        return results


def _with_images(span: Span, request: Request, setting: Pass) -> Span:
    """Put each image's rows in its placeholder's place, at the positions of their grid."""
    ids = request.tokens.qwen_ids[-len(span.embeddings) :]
    places = [at for at, id_ in enumerate(ids) if id_ == IMAGE_TOKEN]
    embeddings, positions = [], []
    done, position = 0, int(span.positions[0, 0])
    for place, image in [*zip(places, request.images, strict=False), (len(ids), None)]:
        embeddings.append(span.embeddings[done:place])
        positions.append(torch.arange(position, position + place - done).expand(3, -1))
        done, position = place + 1, position + place - done
        if image is not None:
            grid = setting.runtime.embed_image(image, setting.device)
            axes = (torch.arange(size) for size in (1, *grid.shape[:2]))
            embeddings.append(grid.flatten(0, 1))
            positions.append(position + torch.cartesian_prod(*axes).t())
            position += max(grid.shape[:2])
            check_limits(sum(map(len, embeddings)), 0)
    return dataclasses.replace(
        span, embeddings=torch.cat(embeddings), positions=torch.cat(positions, dim=1)
    )
