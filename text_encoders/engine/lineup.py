"""The models that one loader loaded, and which of them does what in a call."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from ..families import Taps
from ..models.byt5 import ByT5
from ..models.layers import Model
from ..models.qwen import Qwen
from ..options import Options
from ..prompt import without_byt5
from ..prompt.rules import get_rules
from ..prompt.targets import get_target
from ..weights import EncoderWeights, Residence, open_encoders, open_tower, tower_identity
from .host import Host
from .work import Request, Share, Work

_log = logging.getLogger(__name__)


class Lineup:
    def __init__(
        self, text: EncoderWeights, glyphs: EncoderWeights | None, options: Options
    ) -> None:
        self.options = options
        self.text, self.glyphs = Qwen(text), ByT5(glyphs) if glyphs else None
        self.models: list[Model] = [self.text, self.glyphs] if self.glyphs else [self.text]
        self.tower: EncoderWeights | None = None  # opened when the first image arrives
        self.taps = self.text.fit(get_target(options.target).taps)
        text.residence.wanted = text.worth_holding(self.taps.blocks[-1])
        if glyphs:
            glyphs.residence.wanted = glyphs.worth_holding(glyphs.size["blocks"])

    @classmethod
    def open(
        cls,
        paths: Iterable[Path],
        options: Options,
        host: type[Host],
        mmap: bool = True,
        narrow_to: torch.dtype | None = None,
    ) -> "Lineup":
        get_rules(options.rules)  # a misspelt option is told before a wrong file
        text, glyphs = open_encoders(paths, options.target, mmap=mmap)
        for weights in filter(None, (text, glyphs)):
            weights.check_formats(host.obstacle)
            for notice in weights.notices:
                _log.warning("Glyph Encoder: %s", notice)
        return cls(text.narrowed(narrow_to), glyphs, options)

    @property
    def residences(self) -> list[Residence]:
        loaded = [*(model.weights for model in self.models), self.tower]
        return [weights.residence for weights in loaded if weights]

    def divide(self, requests: Sequence[Request], host: Host, taps: Taps | None) -> Work:
        def share(model: Model, precision: str, taps: Taps) -> Share:
            model.weights.check_unchanged()
            return Share(model, precision, taps, host.patches(model.weights.family))

        text, glyphs = share(self.text, self.options.precision, taps or self.taps), None
        if self.glyphs is None:
            requests = [each._replace(tokens=without_byt5(each.tokens)) for each in requests]
        else:  # always in fp32: it is small, and loses much in bf16
            glyphs = share(self.glyphs, "exact", Taps((len(self.glyphs.blocks),), normed=True))
        return Work(requests, text, glyphs, self.options.batch_tokens)

    def get_ready(self, work: Work) -> list[Residence]:
        """Open the tower if the work needs it, and tell each residence what a GPU would hold."""
        text, has_images = self.text.weights, any(job.pictures for job in work.text.missing())
        text.residence.wanted = text.worth_holding(work.text.taps.blocks[-1])
        # A GGUF projector may have been replaced.
        if has_images and not (self.tower and self.tower.identity == tower_identity(text)):
            self.tower = open_tower(text)
        if tower := self.tower:
            whole = tower.worth_holding(tower.size["blocks"])
            tower.residence.wanted = whole if work.needs_tower else ()
        return self.residences
