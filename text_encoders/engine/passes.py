"""Runs a model on as few rows as it may: never the template twice, and in `fast` only the edit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..buffers import CPU
from ..cache import keys
from ..cache.beginnings import Beginnings
from ..cache.store import DiskStore
from ..errors import WeightFileError
from ..kernels import compiled, hardware
from ..models.layers import Backend
from ..models.qwen import Beginning, Decoded, Qwen, Span
from ..prompt import IMAGE_TOKEN, check_limits
from ..weights import EncoderWeights
from .host import Advance
from .plan import Plan
from .work import Job, Share

# At the published size a token takes 120 kB, so these hold 500 and 2,000 tokens.
_TEMPLATE_BYTES = 64_000_000
_RECENT_BYTES = 256_000_000


class SharedBeginnings:
    """What an engine keeps of earlier passes."""

    def __init__(self, store: DiskStore | None) -> None:
        self._store = store
        self._templates: Beginnings[Beginning] = Beginnings(_TEMPLATE_BYTES)
        self.recent: Beginnings[Beginning] = Beginnings(_RECENT_BYTES)

    def template(self, context: str, ids: Sequence[int]) -> Beginning | None:
        found = self._templates.get(context, ids)
        key = keys.of_template(context, ids)
        if found is None and self._store and (stored := self._store.get(key)):
            found = Beginning(**stored)
            self._templates.put(context, ids, found, found.size)
        return found

    def keep_template(self, context: str, ids: Sequence[int], template: Beginning) -> None:
        self._templates.put(context, ids, template, template.size)
        if self._store is not None:
            self._store.put(keys.of_template(context, ids), vars(template))

    def forget(self) -> None:
        self._templates.clear()
        self.recent.clear()


@dataclass
class Pass:
    """One trip through a model's blocks. Nothing leaves it, or is kept, before it is checked."""

    share: Share
    plan: Plan
    advance: Advance
    beginnings: SharedBeginnings
    tower: EncoderWeights | None

    def __post_init__(self) -> None:
        device = self.plan.device
        machine = hardware.rounding_traits(device), device == CPU and compiled.why_not() is None
        self._context = keys.of_context(self.share.key, self.plan.route.int8, machine)
        self._backend = self._make_backend(self.share.weights, self.share.precision, steps=1)

    def run(self, jobs: Sequence[Job]) -> list[Tensor]:
        """Each job's rows after its crop."""
        if not isinstance(self.share.model, Qwen):
            results: list[Tensor] = self.share.model([job.ids for job in jobs], self._backend)
            self._check(results)
            return results
        # A batch would flush the recent beginnings with prompts that nobody is editing.
        is_edit = len(jobs) == 1 and self.share.precision == "fast" and not jobs[0].images
        if is_edit and self._context:
            results = [self._continue_recent(jobs[0], self._context)]
        else:
            decoded = self._decode([self._span(job) for job in jobs], self._backend)
            results = [each.hidden for each in decoded]
        return [rows[job.boundary.crop :] for job, rows in zip(jobs, results, strict=True)]

    def _continue_recent(self, job: Job, context: str) -> Tensor:
        recent, shared = self.beginnings.recent.longest_shared(context, job.ids)
        is_more = shared > job.boundary.template_length
        beginning = recent.first(shared) if recent and is_more else self._template(job)
        if beginning and len(beginning) == len(job.ids):
            return beginning.hidden
        keep = bool(beginning and beginning.size / len(beginning) * len(job.ids) <= _RECENT_BYTES)
        span = self.share.model.text_span(job.ids, beginning, self._backend, keep)
        [(hidden, kept)] = self._decode([span], self._backend)
        if kept is not None:
            self.beginnings.recent.put(context, job.ids, kept, kept.size)
        return hidden

    def _span(self, job: Job) -> Span:
        span: Span = self.share.model.text_span(job.ids, self._template(job), self._backend)
        return self._with_images(span, job) if job.images else span

    def _template(self, job: Job) -> Beginning | None:
        """The template has a pass of its own even the first time, so that bits never vary."""
        ids, context = job.ids[: job.boundary.template_length], self._context
        if not ids:
            return None
        if context and (found := self.beginnings.template(context, ids)):
            return found
        backend = self._make_backend(self.share.weights, self.share.precision, steps=0)
        [(_, kept)] = self._decode([self.share.model.text_span(ids, None, backend, True)], backend)
        if context and kept:
            self.beginnings.keep_template(context, ids, kept)
        return kept

    def _with_images(self, span: Span, job: Job) -> Span:
        """Put each image's rows in its placeholder's place, at the positions of their grid."""
        assert self.tower is not None
        # Only the text model has int8 matrices.
        precision = "balanced" if self.share.precision == "fast" else self.share.precision
        backend = self._make_backend(self.tower, precision, steps=0)
        ids = job.ids[-len(span.embeddings) :]
        places = [at for at, id_ in enumerate(ids) if id_ == IMAGE_TOKEN]
        embeddings, positions = [], []
        done, position = 0, int(span.positions[0, 0])
        for place, image in [*zip(places, job.images, strict=False), (len(ids), None)]:
            embeddings.append(span.embeddings[done:place])
            positions.append(torch.arange(position, position + place - done).expand(3, -1))
            done, position = place + 1, position + place - done
            if image is not None:
                grid = self.plan.host.embed_image(image, self.tower, backend)
                axes = (torch.arange(size) for size in (1, *grid.shape[:2]))
                embeddings.append(grid.flatten(0, 1))
                positions.append(position + torch.cartesian_prod(*axes).t())
                position += max(grid.shape[:2])
                check_limits(sum(map(len, embeddings)), 0)
        self.tower.check_unchanged()
        return replace(span, embeddings=torch.cat(embeddings), positions=torch.cat(positions, 1))

    def _decode(self, spans: Sequence[Span], backend: Backend) -> list[Decoded]:
        decoded: list[Decoded] = self.share.model(spans, self.share.taps, backend)
        self._check([each.hidden for each in decoded])
        return decoded

    def _make_backend(self, weights: EncoderWeights, precision: str, steps: int) -> Backend:
        """Each block counts as `steps` of progress."""
        advance = self.advance  # not `self`: a cycle would keep the files mapped
        return self.plan.host.wrap(self.plan.backend(weights, precision, lambda: advance(steps)))

    def _check(self, results: Sequence[Tensor]) -> None:
        self.share.weights.check_unchanged()
        self.plan.check_unchanged()
        if not all(result.isfinite().all() for result in results):
            raise WeightFileError(
                f"{self.share.weights.name} gave NaN or infinite values. Remove any LoRA from this "
                "encoder and try again; if that does not help, the file is damaged: download it "
                "again."
            )
