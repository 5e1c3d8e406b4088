"""Find the prompt and its companions among a table's columns or a JSON object's fields."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from ..errors import SourceError
from .records import CAPTION_FIELDS, NO_REGION, BadRow, Fault, Row, SourceOptions
from .regions import NoRegionError

_LANGUAGES = (
    *("en", "eng", "english", "zh", "cn", "chinese", "ja", "jp", "ko", "kr", "ru"),
    *("de", "es", "fr", "it", "nl", "pl", "pt", "tr", "ar", "hi", "vi"),
)
# In order of trust: a later group counts only where no name of an earlier one is present.
_PROMPT_NAMES = (
    ("prompt", "caption", "text"),
    ("prompttext", "textprompt", "captiontext", "positiveprompt", "positive", "imageprompt"),
    ("description", "sentence", "提示词", "プロンプト", "프롬프트", "промпт"),
    ("prompts", "captions", "texts"),
    tuple(name + language for name in ("prompt", "caption", "text") for language in _LANGUAGES),
)
_ID_NAMES = ("id", "promptid", "uid", "uuid", "key")
_LABEL_NAMES = ("label", "class", "classname", "category")
_MEDIA_NAMES = (
    *("media", "mediapath", "filename", "imagepath", "videopath", "filepath"),
    *("image", "video", "file", "path"),
)
_SPLIT_NAMES = ("split",)
_COMPANION_NAMES = frozenset(_ID_NAMES + _LABEL_NAMES + _MEDIA_NAMES + _SPLIT_NAMES)
_USUAL_NAMES = _COMPANION_NAMES.union(
    *_PROMPT_NAMES,
    ("name", "title", "item", "product", "price", "sku", "type", "style", "lettering", "notes"),
)
# A spreadsheet's errors, which stay in the CSV that it saves.
_ERROR = re.compile(r"#(N/A|NAME\?|(DIV/0|VALUE|REF|NUM|NULL|SPILL|CALC)!)")
# As musubi-tuner, diffusers and DiffSynth name the picture that an edit starts from.
_CONTROL_NAME = re.compile(
    r"(control(net)?(image|img|video|path|file)|(conditioning|edit)image)s?(path|file|bytes)?s?\d*"
)


@dataclass(frozen=True)
class Columns:
    """Positions among the names."""

    prompt: int  # for a template that takes no prompt, the last column that it names
    id: int | None = None
    label: int | None = None
    media: int | None = None
    split: int | None = None
    lettering: int | None = None
    controls: Sequence[int] = ()
    fields: Mapping[str, int] = field(default_factory=dict)  # of the template
    has_prompt: bool = True
    names: Sequence[str] = ()

    def row(self, where: str, text_at: Callable[[int], str | None]) -> Row | BadRow:
        def optional(place: int | None) -> str | None:
            text = None if place is None else text_at(place)
            return text if text and not _fault_of(text) else None

        needed = (self.prompt, *self.fields.values(), self.lettering, self.id)
        for place in (*needed, self.label, self.media, self.split):
            if place is not None and (fault := _fault_of(text_at(place))):
                cell = f"The cell under {self.names[place]!r}" if self.names else "A cell"
                if fault is NO_REGION:
                    raise NoRegionError(f"{where}: {cell} {fault}.")
                if place in needed:
                    return BadRow(where, f"{cell} {fault}.")
        if control := next(filter(None, map(text_at, self.controls)), None):
            return refuse_control(where, control)
        taken = self.prompt if self.has_prompt else None
        return Row(
            where,
            (text_at(self.prompt) or "") if self.has_prompt else "",
            id=optional(self.id),
            label=optional(self.label),
            media=optional(self.media),
            split=optional(self.split),
            lettering=optional(self.lettering),
            values={n: text_at(at) or "" for n, at in self.fields.items() if at != taken},
        )


def _fault_of(text: str | None) -> Fault | None:
    if isinstance(text, Fault):
        return text
    return Fault.of_error(text) if text and _ERROR.fullmatch(text) else None


def refuse_control(where: str, image: str) -> BadRow:
    return BadRow(
        where,
        f"The row names a control image ({image[:60]!r}), which the encoder would have to see. "
        "Only text is encoded here: use an edit node, or the trainer's own script.",
    )


@lru_cache(maxsize=1024)  # every record of a JSON file repeats its names
def fold(name: str) -> str:
    """`File Name`, `file_name` and `FILENAME` are one name."""
    return re.sub(r"[\W_]+", "", name).casefold() or name.strip()


def _loosely(name: str) -> str:
    """Like `fold`, but `Price %` is not `Price`."""
    return re.sub(r"[\s_-]+", "", name).casefold()


def is_usual_name(name: str) -> bool:
    return fold(name) in _USUAL_NAMES


def is_control(name: str) -> bool:
    return _CONTROL_NAME.fullmatch(fold(name)) is not None


def describes_media(name: str) -> bool:
    return fold(name) in _MEDIA_NAMES or is_control(name)


def header_score(names: Sequence[str], options: SourceOptions) -> tuple[int, int, int] | None:
    """How much a row looks like the header, or None if it names no column to make a prompt of."""
    folded = [fold(name) for name in names if name]
    wanted = tuple(map(fold, [options.column] if options.column else options.column_fields))
    groups = (wanted,) if wanted else _PROMPT_NAMES
    ranks = [rank for rank, group in enumerate(groups) if any(name in group for name in folded)]
    if not ranks:
        return None
    # One wanted name makes a candidate. Companions and further ones make it likely.
    known = (
        sum(name in _COMPANION_NAMES for name in folded) + len({*wanted} & {*folded}) - bool(wanted)
    )
    return known, -ranks[0], len(folded)


def find_columns(names: Sequence[str], options: SourceOptions, where: str) -> Columns:
    folded = [fold(name) for name in names]

    def only(candidates: Sequence[int], problem: str, advice: str) -> int:
        if len(candidates) == 1:
            return candidates[0]
        listed = ", ".join(repr(name[:40]) for name in names[:40] if name)
        raise SourceError(f"{where}: {problem}. {advice}. The columns are: {listed}.")

    def chosen(wanted: str, advice: str) -> int:
        by_exactness = (
            [place for place, name in enumerate(names) if spelling(name) == spelling(wanted)]
            for spelling in (str, _loosely, fold)
        )
        matches: list[int] = next(filter(None, by_exactness), [])
        if not matches and wanted.isdecimal() and 1 <= int(wanted) <= len(names):
            return int(wanted) - 1
        return only(matches, f"{len(matches) or 'No'} columns are named {wanted!r}", advice)

    def flagged(wanted: str | None, flag: str) -> int | None:
        return chosen(wanted, f"Choose one with {flag}") if wanted else None

    lettering = flagged(options.lettering_column, "--lettering-column")

    by_trust = (
        [place for place, name in enumerate(folded) if name in group and place != lettering]
        for group in _PROMPT_NAMES
    )
    usual_prompts: list[int] = next(filter(None, by_trust), [])
    usual_prompts = [
        at for at in usual_prompts if _loosely(names[at]) == folded[at]
    ] or usual_prompts

    def the_prompt() -> int:
        if (place := flagged(options.column, "--column")) is not None:
            return place
        rivals = " or ".join(repr(names[place]) for place in usual_prompts)
        problem = "No column has a usual name for prompts"
        problem = f"The prompt could be {rivals}" if rivals else problem
        return only(usual_prompts, problem, "Choose one with --column")

    def field_column(name: str) -> int:
        if name in CAPTION_FIELDS and (options.column or not name or name not in folded):
            return the_prompt()
        return chosen(name, f"Correct the template, or write {{{{{name}}}}} to keep the braces")

    fields = {name: field_column(name) for name in options.fields}
    if options.template:
        captions = [place for name, place in fields.items() if name in CAPTION_FIELDS]
        likely = [the_prompt()] if options.column else usual_prompts
        prompts = captions or [place for place in likely if place in fields.values()]
    else:
        prompts = [the_prompt()]

    def companion(usual: Sequence[str]) -> int | None:
        places = (folded.index(name) for name in usual if name in folded)
        return next((place for place in places if place not in prompts), None)

    row_id = flagged(options.id_column, "--id-column")
    return Columns(
        prompts[0] if prompts else max(fields.values()),
        companion(_ID_NAMES) if row_id is None else row_id,
        companion(_LABEL_NAMES),
        companion(_MEDIA_NAMES),
        companion(_SPLIT_NAMES),
        lettering,
        [place for place, name in enumerate(names) if is_control(name)],
        fields,
        bool(prompts),
        names,
    )


def numbered_columns(width: int, options: SourceOptions, where: str) -> Columns:
    """Without a header the id is first and the prompt last, unless a flag gives their numbers."""
    if options.names_columns or options.id_column:
        return find_columns([str(place + 1) for place in range(width)], options, where)
    return Columns(prompt=width - 1, id=0 if width > 1 else None)
