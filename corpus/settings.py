"""The choices of one run."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..text_encoders.options import Options
from ..text_encoders.prompt import Tokens, tokenize, without_byt5
from .trainers import Trainer


@dataclass(frozen=True)
class EncoderSettings:
    qwen: Path | None  # None only in a dry run
    byt5: Path | None
    options: Options
    trainer: Trainer | None = None

    def tokenize(
        self, prompt: str, lettering: Sequence[str] | None = None, *, has_byt5: bool
    ) -> Tokens:
        """`lettering` is what an earlier reading found, which the bare prompt may not show."""
        target, rules = self.options.target, self.options.rules
        read = self.trainer.tokenize if self.trainer else tokenize
        tokens = read(prompt, target, rules)
        if lettering is not None and tokens.lettering != list(lettering):
            tokens = read(prompt, target, rules, lettering)
        return tokens if has_byt5 else without_byt5(tokens)


@dataclass(frozen=True)
class Selection:
    min_tokens: int = 0
    max_tokens: int | None = None
    validation_share: float | None = None  # None: keep the source's own split
    seed: int = 0


@dataclass(frozen=True)
class Cluster:
    address: str | None = None  # None: start a private Ray on this machine
    workers: int | None = None  # None: one for each GPU, or else for each node


def token_digest(tokens: Tokens) -> str:
    """Under one set of weights and options, equal digests mean equal conditioning."""
    ids = [list(tokens.qwen_ids), tokens.crop, list(tokens.byt5_ids or ())]
    return hashlib.sha256(json.dumps(ids).encode()).hexdigest()[:32]
