"""Other names for a model's weights, under which more LoRAs find them.

ComfyUI derives a LoRA's keys from the names in `state_dict`, so it maps the aliases' too.
"""

import re
from typing import Any

from torch import Tensor

from ..encoder import LoadedEncoder

# What a key has after "transformer.", and what trainers have written in its place.
_RENAMINGS = (
    ("model.layers.", "model.language_model.layers."),
    ("model.layers.", "model.model.language_model.layers."),
    ("model.layers.", "model.model.layers."),
    ("model.lm_head.", "lm_head."),
    ("encoder.block.", "model.encoder.block."),  # which gives a lone T5 the keys `lora_te_`
)


def add_aliases(model: Any, encoder: LoadedEncoder) -> None:
    for key in (key for key, each in encoder.stored.items() if len(each.shape) == 2):
        for own, other in _RENAMINGS:
            alias = re.sub(rf"(?<=\btransformer\.){re.escape(own)}", other, key, count=1)
            if alias not in encoder.stored:
                encoder.aliases[alias] = key
    model.register_state_dict_post_hook(_show_aliases)


def _show_aliases(model: Any, state: dict[str, Tensor], prefix: str, _: object) -> None:
    aliases = model.glyph.aliases.items()
    state.update({prefix + a: state[prefix + key] for a, key in aliases if prefix + key in state})
