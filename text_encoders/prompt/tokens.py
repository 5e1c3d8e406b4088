"""The dual tokenizer: a prompt's ids for Qwen, and its lettering's ids for ByT5."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from . import byt5, like_comfyui, notices, template
from .boundary import Boundary, boundary_of
from .choices import Neighbours, neighbours_of, with_choices
from .ending import Ending, ending_of, finish
from .expectations import Target
from .filled import FilledPrompt
from .limits import check_limits, check_text
from .notices import Notice
from .quotes import Quote, lettering_in, match_quotes, read_quotes
from .qwen import END_OF_TEXT, IMAGE_PLACEHOLDER
from .rules import Rules, get_rules
from .targets import TARGETS, get_target
from .template import Frame
from .text import clean, entries_of


@dataclass(frozen=True)
class Tokens:
    """What each encoder receives for one prompt."""

    target: Target
    rules: str
    qwen_ids: list[int]
    """The filled template, with the target's padding. Each image is one `IMAGE_TOKEN`."""
    crop: int
    """How many leading rows of Qwen's output are dropped. At least one remains."""
    template_length: int
    """How many leading ids are the same for all prompts. It may be 0, and is never all."""
    lettering: list[str]
    notices: list[str]
    glyph_text: str | None
    """ByT5's input, before any truncation."""
    byt5_ids: list[int] | None
    quotes: Sequence[Quote] = ()
    """The lettering and what was left out of it, each with its reason, in reading order."""
    quotes_as_read: Sequence[Quote] = ()
    """The same before the user's choices. Empty if the lettering was given, and none apply."""
    neighbours: Sequence[Neighbours] = ()
    """For each of those, the words beside it, by which a choice tells equal entries apart."""

    @property
    def ending(self) -> Ending:
        return ending_of(self.qwen_ids, self.crop, self.target)

    @property
    def qwen_count(self) -> int:
        """The tokens that count toward the maker's limit."""
        return len(self.qwen_ids) - self.crop - sum(self.ending)


def tokenize(
    prompt: str,
    target: str | Target = "hunyuan_image",
    rules: str = "standard",
    lettering: str | Sequence[str] | None = None,
    *,
    llama_template: str | None = None,
    image_count: int = 0,
    prevent_empty_text: bool = False,
    choices: str = "",
) -> Tokens:
    """Tokenize a prompt for both encoders. No weights are needed.

    `lettering` replaces the prompt's quotes. It is a sequence of entries, or a string with one
    entry a line; an empty one means no lettering. `llama_template` replaces the target's template
    and has `{}` where the prompt goes. `choices` has a line for each entry that is to be sent
    (`+TEXT`) or left out (`-TEXT`) whatever the reader makes of it. The prompt may hold a
    placeholder for each of `image_count` pictures.

    >>> tokenize('A 27" monitor showing "HELLO"').glyph_text
    'Text "HELLO". '
    """
    model, chosen = get_target(target), get_rules(rules)
    prompt = check_text(prompt, "prompt")
    is_read = lettering is None
    if is_read and isinstance(prompt, FilledPrompt):
        lettering = prompt.lettering(lambda text: _lettering_of(text, model, chosen))
    if chosen.literal:
        prompt = clean(prompt)
    if not prompt and (prevent_empty_text or rules in model.space_if_empty):
        prompt = " "

    found: list[str] = []
    frame = template.frame_of(prompt, model, chosen, llama_template)
    filled = template.fill(frame.texts, prompt, model, chosen, image_count)
    found += _about_the_frame(prompt, frame, model, chosen)
    if image_count and not model.reads_pictures:
        found.append(_reads_no_pictures(model))
    qwen_ids, boundary = _fit(filled or [END_OF_TEXT], frame, model, chosen, image_count, found)
    check_limits(len(qwen_ids), 0)

    patterns = model.quotes_for(chosen)
    distinct = dict.fromkeys if patterns and not patterns.keeps_duplicates else list
    every, spans = _quotes(prompt, model, chosen, lettering, found)
    as_read = list(distinct(every))
    if spans and len(as_read) < len(every):  # of repeats, the first stays
        first = dict(zip(reversed(every), reversed(spans), strict=True))
        spans = [first[quote] for quote in as_read]
    neighbours = neighbours_of(as_read, spans, prompt)
    quotes = with_choices(as_read, neighbours, choices) if is_read else as_read
    entries = list(distinct(lettering_in(quotes)))
    glyph_text = byt5.glyph_text_of(entries) if entries else None
    byt5_ids = _byt5_ids(glyph_text, model, chosen, found) if glyph_text else None
    check_limits(len(qwen_ids), len(byt5_ids or ()))

    found += notices.about_syntax(prompt, entries)
    if not template.is_own_template(prompt, model, chosen):
        typed = prompt.replace(IMAGE_PLACEHOLDER, "", image_count)
        found += notices.about_tags(typed, glyph_text, chosen)
    open_to_choices = (as_read, neighbours) if is_read else ([], [])
    return Tokens(
        model,
        rules,
        qwen_ids,
        *boundary,
        entries,
        found,
        glyph_text,
        byt5_ids,
        quotes,
        *open_to_choices,
    )


def without_byt5(tokens: Tokens) -> Tokens:
    """The same tokens for an encoder that has no ByT5 loaded."""
    if tokens.byt5_ids is None:
        return tokens
    return replace(
        tokens, glyph_text=None, byt5_ids=None, notices=[*tokens.notices, notices.NO_BYT5]
    )


def _about_the_frame(prompt: str, frame: Frame, target: Target, rules: Rules) -> list[str]:
    if template.is_own_template(prompt, target, rules):
        return [notices.OWN_TEMPLATE]
    return [notices.PROMPT_LEFT_OUT] if len(frame.texts) == 1 else []


def _reads_no_pictures(target: Target) -> str:
    return Notice(
        "reads_no_pictures",
        "The target {target} is for a model that reads no images from Qwen. If this is an edit "
        "workflow, choose its model as the loader's target: {targets}.",
        target=target.name,
        targets=", ".join(name for name, each in TARGETS.items() if each.reads_pictures),
    )


def _fit(
    ids: list[int], frame: Frame, target: Target, rules: Rules, image_count: int, found: list[str]
) -> tuple[list[int], Boundary]:
    """To the maker's length."""
    boundary = boundary_of(ids, frame, target, rules)
    if image_count and target.padding is None:  # the edit pipelines have no limit
        return ids, boundary
    opening = boundary.crop
    if target.is_tokenized_apart:
        opening = len(template.encode_apart(frame.texts[:1], target, rules))
    closing = target.closing if frame.head else 0
    return finish(ids, opening, closing, target, rules, found), boundary


def _quotes(
    prompt: str, target: Target, rules: Rules, given: str | Sequence[str] | None, found: list[str]
) -> tuple[list[Quote], list[range]]:
    """With their spans, if they come from the prompt."""
    entries = None if given is None else _given_entries(given)
    patterns = target.quotes_for(rules)
    if patterns is None:
        if entries:
            found.append(notices.about_ignored_lettering(target))
        return [], []

    spans: list[range] = []
    if entries is not None:
        quotes = [Quote(entry) for entry in entries]
    else:
        quotes, unpaired, spans = (
            read_quotes(prompt, target.is_video)
            if rules.literal
            else match_quotes(prompt, patterns)
        )
        found += notices.about_quotes(prompt, unpaired, rules)
    if rules.follows_core:
        return [Quote(like_comfyui.unescape(quote.text)) for quote in quotes], spans
    return quotes, spans


def _lettering_of(text: str, target: Target, rules: Rules) -> list[str]:
    quotes, _ = _quotes(clean(text) if rules.literal else text, target, rules, None, [])
    return lettering_in(quotes)


def _given_entries(lettering: str | Sequence[str]) -> list[str]:
    texts = lettering if isinstance(lettering, Sequence) else [lettering]
    if not isinstance(texts, str):
        texts = "\n".join(check_text(text, "lettering") for text in texts)
    return entries_of([clean(check_text(texts, "lettering"))])


def _byt5_ids(glyph_text: str, target: Target, rules: Rules, found: list[str]) -> list[int]:
    ids, limit = byt5.encode(glyph_text, rules), target.byt5_limit
    if limit is None or len(ids) <= limit:
        return ids
    found.append(notices.about_length("lettering", "ByT5", len(ids), limit, rules.truncates))
    return [*ids[: limit - 1], byt5.END_TOKEN] if rules.truncates else ids
