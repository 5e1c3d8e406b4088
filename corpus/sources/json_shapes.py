"""Take the records out of the shapes that people and programs save a collection in."""

from collections.abc import Iterable, Iterator
from typing import Any

from .columns import describes_media, fold, header_score
from .json_values import RepeatingObject, Value
from .records import Notice, SourceOptions, is_media, looks_like_id

_MAX_DEPTH = 8
_SAMPLE_ITEMS = 100
_LISTS_OF_OTHER_THINGS = ("tags", "keywords", "labels", "classes", "categories", "authors")

Object = dict[str, Any]
Found = tuple[str, Any]  # a record's place in its value, and the record


def flatten(value: Object, prefix: str = "") -> Object:
    """Name nested fields by their paths: `meta.caption`, `captions.0`."""
    fields = {}
    for name, field in value.items():
        if isinstance(field, list):
            field = {str(place): item for place, item in enumerate(field[:_SAMPLE_ITEMS])}
        if isinstance(field, dict) and prefix.count(".") < _MAX_DEPTH:
            fields.update(flatten(field, f"{prefix}{name}."))
        else:
            fields[prefix + name] = field
    return fields


class Shapes:
    def __init__(self, options: SourceOptions, *, is_whole_file: bool) -> None:
        """An object that is a whole file is likelier to hold records than to be one."""
        self._options = options
        self._is_whole_file = is_whole_file
        self._told: set[tuple[str, ...]] = set()

    def records(self, value: Value) -> Iterator[Value | Notice]:
        where, content, is_item = value
        left_out: list[str] = []
        is_alone = self._is_whole_file and not is_item
        found = None
        if isinstance(content, list) and not is_item:
            found = _items(content, "item")
        elif isinstance(content, dict):
            found = self._inside(content, left_out, is_alone)
            unread = [name for name, field in content.items() if _all(field, str | dict)]
            if found is None and is_alone and unread and not self._options.column:
                yield Notice(where, f"Read as one prompt, without the lists {_listed(unread)}.")
        yield from _about_repeats(where, content)
        if found is None:
            yield value
            return
        if left_out and tuple(left_out) not in self._told:
            self._told.add(tuple(left_out))
            yield Notice(where, f"Left out, since the prompts are elsewhere: {_listed(left_out)}.")
        for place, record in found:
            yield from _about_repeats(f"{where}, {place}", record)
            yield Value(f"{where}, {place}" if place else where, record)

    def _inside(
        self, value: Object, left_out: list[str], is_alone: bool, depth: int = 0
    ) -> list[Found] | None:
        """The records that an object holds, or None if it is one itself."""
        if depth > _MAX_DEPTH or self._is_record(value, is_alone):
            return None
        if (rows := self._rows_of_columns(value)) is not None:
            return rows
        # A description may be the file's or a record's. Only a list of "prompts" settles that.
        has_text = self._names_prompt(name for name in value if isinstance(value[name], str))
        keyed = [name for name in value if self._has_prompt(value[name])]
        is_keyed = (is_alone and len(keyed) > 1) or (keyed and all(map(looks_like_id, keyed)))
        has_only_ids = is_alone and all(map(looks_like_id, value))
        media = {n: v for n, v in value.items() if describes_media(n) and isinstance(v, str)}
        lists = self._lists_of_prompts(value, is_alone, has_text)

        found: list[Found] = []
        others = []
        for name, field in value.items():
            may_hold = is_alone or not has_text or self._names_prompt([name])
            if name in lists:
                parent = {"path": name} if is_media(name) else media
                items = [_beside(item, parent, self._options) for item in field]
                found += _items(items, f"{name[:40]} item")
            elif (is_keyed and isinstance(field, dict)) or (
                has_only_ids and isinstance(field, str)
            ):
                key = {"key": name, **({"path": name} if is_media(name) else {})}
                found.append((name[:80], _beside(field, key, self._options)))
            elif (
                isinstance(field, dict)
                and may_hold
                and (inner := self._inside(field, left_out, is_alone, depth + 1))
            ):
                found += inner
            elif name not in media:
                others.append(name)
        if found:
            left_out += others
        return found or None

    def _is_record(self, value: Object, is_alone: bool) -> bool:
        if self._options.column or self._options.column_fields:
            # pandas' `prompt.0` is not `prompt`, and `captions.0` was asked for by that name.
            return self._names_prompt(flatten(value))
        lists = {fold(name): field for name, field in value.items() if isinstance(field, list)}
        if is_alone and (
            "prompts" in lists or any(self._has_prompt(v[0]) for v in lists.values() if v)
        ):
            return False  # its "text" or "caption" is about the file
        texts = [name for name in value if not isinstance(value[name], list | dict)]
        score = header_score(texts, self._options)
        return score is not None and score[1] >= -1  # by a name more telling than "description"

    def _rows_of_columns(self, value: Object) -> list[Found] | None:
        """pandas' layouts: `columns` (its default), `list` and `split`."""
        names, data = value.get("columns"), value.get("data", [])
        if isinstance(names, list) and _all(data, list):
            return _items([dict(zip(map(str, names), row, strict=False)) for row in data], "row")
        if not self._names_prompt(value):
            return None
        columns = list(value.values())
        if len(columns) > 1 and _all(columns, list) and len(set(map(len, columns))) == 1:
            is_plain = not any(isinstance(cell, dict) for column in columns for cell in column)
            rows = [dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True)]
            return _items(rows, "row") if is_plain else None
        if not _all(columns, dict) or any(map(self._has_prompt, columns)):
            return None
        if any(isinstance(cell, dict) for column in columns for cell in column.values()):
            return None
        return [
            (
                f"row {index[:80]}",
                {
                    **({} if index.isdecimal() else {"key": index}),
                    **{name: column.get(index) for name, column in value.items()},
                },
            )
            for index in dict.fromkeys(index for column in columns for index in column)
        ]

    def _lists_of_prompts(self, value: Object, is_alone: bool, has_text: bool) -> set[str]:
        samples = {n: v[:_SAMPLE_ITEMS] for n, v in value.items() if isinstance(v, list)}
        named = {name for name in samples if self._names_prompt([name])}
        if self._options.column and any(isinstance(field, dict) for field in value.values()):
            named = set()  # beside nested objects, --field more likely means one place in a list
        of_records = {n for n, sample in samples.items() if any(map(self._has_prompt, sample))}
        if named or of_records or not is_alone or self._options.column:
            return named | of_records if is_alone or not has_text else named
        # Under any other name, strings are prompts if they are the only list, or are phrases.
        return {
            name
            for name, sample in samples.items()
            if _all(sample, str)
            and fold(name) not in _LISTS_OF_OTHER_THINGS
            and (
                len(samples) == 1
                or is_media(name)
                or any(" " in text or not text.isascii() for text in sample)
            )
        }

    def _has_prompt(self, value: Any) -> bool:
        return isinstance(value, dict) and self._names_prompt(
            name for name in value if not isinstance(value[name], list | dict)
        )

    def _names_prompt(self, names: Iterable[str]) -> bool:
        return header_score(list(names), self._options) is not None


def _all(values: Any, kind: Any) -> bool:
    return isinstance(values, list) and bool(values) and all(isinstance(v, kind) for v in values)


def _items(items: list[Any], noun: str) -> list[Found]:
    return [(f"{noun} {n}" if len(items) > 1 else "", item) for n, item in enumerate(items, 1)]


def _beside(record: Any, companions: Object, options: SourceOptions) -> Any:
    if companions and isinstance(record, str):
        record = {options.column or "prompt": record}
    return {**companions, **record} if companions and isinstance(record, dict) else record


def _about_repeats(where: str, value: Any) -> Iterator[Notice]:
    if isinstance(value, RepeatingObject):
        repeated = _listed(value.repeated)
        yield Notice(where, f"Only the last value was read of a name that is repeated: {repeated}.")


def _listed(names: list[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:10]) + " and others" * (len(names) > 10)
