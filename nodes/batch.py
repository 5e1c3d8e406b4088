"""The prompts of a batch, as the node and its preview both read them."""

import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from ..text_encoders.errors import PromptError
from ..text_encoders.prompt.filled import FilledPrompt

T = TypeVar("T")


def prompts_of(text: list[Any], split_lines: bool) -> list[str]:
    """The items of a list stay whole. ComfyUI passes a text just as it does a list of one."""
    if len(text) != 1 or isinstance(text[0], FilledPrompt):
        return text
    if isinstance(text[0], list | tuple):  # a list sent as one value
        return list(text[0])
    if isinstance(text[0], str) and split_lines:
        return [line for line in re.split(r"\r\n|\r|\n", text[0]) if line.strip("\ufeff").strip()]
    return text


def tokenize_each(prompts: list[str], tokenize: Callable[[str], T]) -> Iterator[T]:
    for number, prompt in enumerate(prompts, 1):
        try:
            yield tokenize(prompt)
        except PromptError as error:
            raise PromptError(f"Prompt {number}: {error}") from error
