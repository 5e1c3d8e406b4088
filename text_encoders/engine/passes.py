"""Runs a model on as few rows as it may: a beginning that prompts share is computed once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..backends.cpu import CpuBackend
from ..buffers import CPU
from ..cache import keys
from ..cache.beginnings import Beginnings, Rows
from ..errors import WeightFileError
from ..kernels import compiled, hardware
from ..models.qwen import Qwen
from ..models.spans import Beginning, Span
from ..prompt.qwen import END_OF_TEXT
from ..weights import EncoderWeights
from .host import Advance
from .kept import SharedBeginnings
from .pictures import Picture, positions_of
from .plan import Plan
from .work import Job, Share

Keeper = Callable[[Beginning], object]


@dataclass
class Pass:
    """One trip through a model's blocks. Nothing leaves it, or is kept, before it is checked."""

    share: Share
    plan: Plan
    advance: Advance
    beginnings: SharedBeginnings
    tower: EncoderWeights | None

    def __post_init__(self) -> None:
        device, share, advance = self.plan.device, self.share, self.advance
        # The callback must not hold `self`: a cycle would keep the files mapped.
        backend = self.plan.backend(share.weights, share.precision, lambda: advance(1))
        self._backend = self.plan.host.wrap(backend)
        has_kernels = device == CPU and compiled.why_not() is None
        machine = hardware.rounding_traits(device), has_kernels, str(backend.dtype)
        self._context = keys.of_context(share.key, self.plan.route.int8, machine)
        # Whether a row's bits are the same whichever rows share its products. A LoRA's are not.
        is_compiled = isinstance(backend, CpuBackend) and backend.is_repeatable()
        self.is_repeatable = is_compiled and share.patches == ""
        self._spans: dict[Rows, Span] = {}  # the beginnings that this pass has to compute
        self._keepers: dict[Span, Keeper] = {}

    def run(self, jobs: Sequence[Job]) -> list[Tensor]:
        """The rows that each job wants."""
        if not isinstance(self.share.model, Qwen):
            results: list[Tensor] = self.share.model([job.ids for job in jobs], self._backend)
            self._check(results)
            return results
        ends = [self._last_span(job, is_alone=len(jobs) == 1) for job in jobs]
        spans = [s for s in dict.fromkeys([*self._spans.values(), *ends]) if isinstance(s, Span)]
        decoded = self.share.model(spans, self.share.taps, self._backend) if spans else []
        self._check([each.hidden for each in decoded])
        by_span = dict(zip(spans, decoded, strict=True))
        for span, keep in self._keepers.items():
            keep(by_span[span].kept)
        wholes = ((by_span[end] if isinstance(end, Span) else end).hidden for end in ends)
        return [job.wanted_rows(whole) for job, whole in zip(jobs, wholes, strict=True)]

    def _last_span(self, job: Job, is_alone: bool) -> Span | Beginning:
        """With the template and the pictures before it, each computed now or taken as kept.

        The prompt is cut at the same places either way, so its bits never depend on history.
        """
        rows, kept = job.sequence, self.beginnings
        template, pictures = rows[: job.layout.template_length], rows[: job.pictures_end]
        # `fast` reuses an edited text's beginning even where that moves the last bits.
        is_fast_edit = is_alone and self.share.precision == "fast" and not pictures
        takes_any = self.is_repeatable or is_fast_edit
        before: Span | Beginning | None = self._kept(job, template, pictures, takes_any)
        for cut, shelf in ((template, None), (pictures, kept.pictures)):
            if len(cut) > (before.end if before else 0):
                if cut not in self._spans:
                    self._spans[cut] = self._span(job, before, len(cut), self._keeper(cut, shelf))
                before = self._spans[cut]
        if before and before.end == len(rows) and not job.layout.padding:
            return before
        # A batch would flush the recent beginnings with prompts that nobody is editing.
        keeper = self._keeper(rows, kept.recent) if takes_any and is_alone else None
        return self._span(job, before, len(rows), keeper, is_last=True)

    def _kept(self, job: Job, template: Rows, pictures: Rows, takes_any: bool) -> Beginning | None:
        if (context := self._context) is None:
            return None
        if takes_any:
            found = self.beginnings.longest(context, job.sequence)
        else:
            found = self.beginnings.pictures.get(context, pictures)
        if template and (found is None or found.end <= len(template)):
            return self.beginnings.template(context, template)
        return found

    def _keeper(self, rows: Rows, shelf: Beginnings[Beginning] | None) -> Keeper | None:
        """What will keep these rows, if they fit. Templates have no shelf: they go to disk too."""
        if (context := self._context) is None:
            return None
        beginnings = self.beginnings
        if shelf is None:
            return lambda kept: beginnings.keep_template(context, rows, kept)
        if shelf.make_room(len(rows) * self.share.model.row_bytes(self.share.taps)):
            return lambda kept: shelf.put(context, rows, kept, kept.size)
        return None

    def _span(
        self,
        job: Job,
        before: Span | Beginning | None,
        end: int,
        keeper: Keeper | None,
        is_last: bool = False,
    ) -> Span:
        start, padding = before.end if before else 0, job.layout.computed_padding if is_last else 0
        ids = [row if isinstance(row, int) else END_OF_TEXT for row in job.sequence[start:end]]
        table = self.share.model.model.embed_tokens
        embeddings = table(torch.tensor(ids + [END_OF_TEXT] * padding), self._backend)
        positions = positions_of(len(job.sequence) + padding, job.pictures)
        positions = positions[:, start : end + padding]
        if padding and job.layout.padding_position is not None:
            positions[:, -padding:] = job.layout.padding_position
        deepstack = []
        for picture in job.pictures:
            if start <= picture.start < end:
                seen = self._tower_output(picture)
                embeddings[picture.start - start : picture.end - start] = seen[0]
                deepstack.append((picture.start - start, seen[1:]))
        span = Span(embeddings, positions, before, padding=padding, deepstack=deepstack)
        span = replace(span, keep=keeper is not None, apart=not (is_last or self.is_repeatable))
        if keeper is not None:
            self._keepers[span] = keeper
        return span

    def _tower_output(self, picture: Picture) -> Tensor:
        context, kept = self._context, self.beginnings.tower_outputs
        if context and (found := kept.get(context, [picture.key])) is not None:
            return found
        assert self.tower is not None
        # Only the text model has int8 matrices.
        precision = "balanced" if self.share.precision == "fast" else self.share.precision
        backend = self.plan.host.wrap(self.plan.backend(self.tower, precision, lambda: None))
        output = self.plan.host.embed_image(picture.pixels, self.tower, backend)
        self.tower.check_unchanged()
        self._check([output])
        if context:
            kept.put(context, [picture.key], output, output.nbytes)
        return output

    def _check(self, results: Sequence[Tensor]) -> None:
        self.share.weights.check_unchanged()
        self.plan.check_unchanged()
        if not all(result.isfinite().all() for result in results):
            raise WeightFileError(
                f"{self.share.weights.name} gave NaN or infinite values. Remove any LoRA from this "
                "encoder and try again; if that does not help, the file is damaged: download it "
                "again."
            )
