"""Recognises a state dict as the loaders do a file, so that a test need not write gigabytes."""

from collections.abc import Mapping

from torch import Tensor

from ..text_encoders.prompt import get_target
from ..text_encoders.weights import EncoderWeights
from ..text_encoders.weights.contents import Contents, entries_of
from ..text_encoders.weights.loading import load
from ..text_encoders.weights.problems import refusing
from ..text_encoders.weights.recognition import recognise


def weights_from_state_dict(
    state_dict: Mapping[str, Tensor], name: str, target: str = "hunyuan_image"
) -> list[EncoderWeights]:
    with refusing(get_target(target)):
        encoders = recognise(Contents(name, entries_of(state_dict)), get_target(target))
        return [load(encoder, False) for encoder in encoders]
