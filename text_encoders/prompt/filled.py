"""Prompts made from a user's template and a row's values, in which a value stays text."""

import re
from collections.abc import Callable, Mapping

from .limits import check_length

# `{name}`, or `{{name}}` for the braces themselves. JSON and `{red|blue}` are no fields.
_FIELD = re.compile(r'\{(\{[^{}"|\n]*\})\}|\{([^{}"|\n]*)\}')
# While quotes are read, a plain word stands for each value. Digits would end in an inch mark.
_STAND_IN = re.compile(r"Zqv[a-j]+qz")
_DIGITS_AS_LETTERS = str.maketrans("0123456789", "abcdefghij")


class FilledPrompt(str):
    """A prompt that remembers where its values are. It is a string, so any node can take it."""

    outline: str  # the template, with a stand-in for each value
    values: Mapping[str, str]  # by stand-in
    inner: str | None  # the stand-in of a value that is a prompt itself, with quotes of its own
    given: str | None  # lettering that replaces the quotes

    @classmethod
    def whole(cls, text: str, lettering: str) -> "FilledPrompt":
        """A prompt that no template made."""
        return PromptTemplate("{}").fill({"": text}, "", lettering)

    def lettering(self, read: Callable[[str], list[str]]) -> str | list[str] | None:
        """None if `read`, which lists a text's lettering, is right about the filled prompt."""
        if self.given is not None:
            return self.given
        outlined = read(self.outline)
        entries = [_fill(entry, self.values) for entry in outlined]
        if self.inner and not any(self.inner in entry for entry in outlined):
            before = len(read(self.outline.partition(self.inner)[0]))
            entries[before:before] = read(self.values[self.inner])
        return None if entries == read(str(self)) else entries


class PromptTemplate:
    def __init__(self, text: str, field: re.Pattern[str] = _FIELD) -> None:
        """`field` has the name in its group 2, or else text to keep in its group 1."""
        self.text = text
        self._stand_ins: dict[str, str] = {}
        self._outline = field.sub(lambda found: found[1] or self._stand_in(found[2]), text)
        self.fields = list(self._stand_ins)

    def fill(
        self, values: Mapping[str, str], inner: str | None = None, lettering: str | None = None
    ) -> FilledPrompt:
        """`inner` is the field that holds a prompt."""
        by_stand_in = {word: values[name] for name, word in self._stand_ins.items()}
        uses = _STAND_IN.findall(self._outline)
        check_length(sum(len(by_stand_in.get(word, word)) for word in uses), "prompt")
        prompt = FilledPrompt(_fill(self._outline, by_stand_in).strip())
        prompt.outline, prompt.values, prompt.given = self._outline, by_stand_in, lettering
        prompt.inner = None if inner is None else self._stand_ins[inner]
        return prompt

    def _stand_in(self, name: str) -> str:
        letters = str(len(self._stand_ins)).translate(_DIGITS_AS_LETTERS)
        return self._stand_ins.setdefault(name.strip(), f"Zqv{letters}qz")


def _fill(outline: str, values: Mapping[str, str]) -> str:
    return _STAND_IN.sub(lambda found: values.get(found[0], found[0]), outline)
