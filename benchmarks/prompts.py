"""Prompts of exact lengths."""

import itertools

from ..text_encoders.prompt import MAX_BYT5_TOKENS, MAX_QWEN_TOKENS, tokenize

_OPENING = 'A theatre poster headed "The Lighthouse Keeper and Her Daughter".'  # 48 ByT5 tokens
_SCENE = (
    "A white tower stands on black rocks above a rough green sea and its lamp throws one long "
    "beam through the rain while two small figures in yellow coats climb the wet stone steps"
)
_ENDINGS = (
    "Gulls circle high above the mast of a small red boat.",
    "Thin fog lies low on the water beyond the far wall.",
)
# They begin differently, so that only the picture is reused.
INSTRUCTIONS = (
    "Make it snow, and give the man a red woollen hat",
    "Turn the sky orange, and remove the two parked cars",
)


def of_length(tokens: int, ending: str = "", target: str = "hunyuan_image") -> str:
    """A prompt with lettering, of which this many tokens remain after the crop."""
    words = [_OPENING]
    for word in itertools.cycle(_SCENE.split()):
        prompt = " ".join([*words, ending]).strip()
        length = tokenize(prompt, target).qwen_count
        if length == tokens:
            return prompt
        if length > tokens:
            break
        words.append(word)
    raise ValueError(f"No prompt has exactly {tokens} tokens.")


def usual(target: str = "hunyuan_image") -> str:
    return of_length(62, target=target)


def longest() -> str:
    """A prompt at the limits of both encoders."""
    lettering = "OPEN " * ((MAX_BYT5_TOKENS - len('Text "". ')) // len("OPEN "))
    quoted = f'"{lettering.strip()}"'
    return quoted + " fox" * (MAX_QWEN_TOKENS - len(tokenize(quoted).qwen_ids))


def before_and_after_an_edit(tokens: int) -> tuple[str, str]:
    """Two prompts of about that many tokens whose last sentences differ."""
    before = of_length(tokens, _ENDINGS[0])
    return before, before.replace(*_ENDINGS)


def short_ones() -> list[str]:
    """32 different prompts of about 12 tokens."""
    animals = ("fox", "owl", "cat", "dog", "bear", "horse", "wolf", "deer")
    places = ("deep snow", "tall grass", "warm rain", "thick fog")
    return [
        f"A small red {animal} asleep in {place} at first light"
        for animal, place in itertools.product(animals, places)
    ]
