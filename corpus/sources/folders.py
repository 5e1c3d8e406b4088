"""Trees of captions or sidecars beside media files, and a folder per class."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from ...text_encoders.prompt.filled import PromptTemplate
from ..errors import SourceError
from .json_records import SAMPLE_RECORDS, Fields
from .json_values import Value, parse_json
from .records import BadRow, Event, Notice, Row, SourceOptions, compose_accents, is_media
from .regions import NoRegionError
from .text_files import MAX_LINE_CHARACTERS, TextFile

DEFAULT_TEMPLATE = "a photo of a {words}"

_TEXT_SUFFIXES = (".txt", ".caption")
_JSON_SUFFIXES = (".json",)
_CLASS_FIELD = re.compile(r"()\{(|label|class|name|words)\}")  # other braces stay as they are


@dataclass(frozen=True)
class _Group:
    """Files of one folder that share a stem. Paths are relative to the root, with slashes."""

    stem: str
    media: list[str]
    others: list[str]

    def caption(self, suffixes: tuple[str, ...]) -> str | None:
        matches = (name for end in suffixes for name in self.others if name.lower().endswith(end))
        return next(matches, None)

    def rows(self, row: Row) -> Iterator[Row]:
        """One for each media file. Where several share the stem, their ids keep the suffix."""
        if len(self.media) > 1:
            yield from (replace(row, id=name, media=name) for name in self.media)
        else:
            yield replace(row, id=self.stem, media=next(iter(self.media), None))


@dataclass(frozen=True)
class Tree:
    root: Path
    excluded: Collection[Path] = ()  # resolved

    def list_folder(self, folder: Path) -> tuple[list[str], list[str]]:
        """The sorted names of subfolders and of files, less the hidden and the excluded."""
        real = folder.resolve()
        skipped = {"__MACOSX", *(path.name for path in self.excluded if path.parent == real)}
        folders: list[str] = []
        files: list[str] = []
        with os.scandir(folder) as entries:
            for entry in entries:
                if not entry.name.startswith(".") and entry.name not in skipped:
                    (folders if entry.is_dir() else files).append(entry.name)
        return sorted(folders, key=compose_accents), sorted(files, key=compose_accents)

    def groups(self, prefix: str = "", parents: tuple[Path, ...] = ()) -> Iterator[_Group]:
        folder = self.root / prefix
        if folder.resolve() in parents:  # a link back up the tree
            return
        folders, files = self.list_folder(folder)
        by_stem = defaultdict(list)
        for name in files:
            by_stem[_stem(name)].append(name)
        for stem, names in by_stem.items():
            media = [prefix + name for name in names if is_media(name)]
            others = [prefix + name for name in names if not is_media(name)]
            yield _Group(prefix + stem, media, others)
        for name in folders:
            yield from self.groups(f"{prefix}{name}/", (*parents, folder.resolve()))


def read_folder(tree: Tree, options: SourceOptions) -> Iterator[Event]:
    takes_class = _CLASS_FIELD.search(options.template or "") and not (
        {"caption", "prompt"} & {*options.fields}
    )
    if options.format == "classes" or (options.format == "auto" and takes_class):
        return _read_classes(tree, options.template)
    choices = [_JSON_SUFFIXES] if options.names_columns else [_TEXT_SUFFIXES, _JSON_SUFFIXES]
    for suffixes in choices:
        if any(group.media and group.caption(suffixes) for group in tree.groups()):
            return _read_captions(tree, suffixes, options, has_media=True)
    may_be_classes = options.format == "auto" and not options.names_columns and not options.template
    if may_be_classes and any(group.media and "/" in group.stem for group in tree.groups()):
        return _read_classes(tree, None)
    for suffixes in choices:
        if any(group.caption(suffixes) for group in tree.groups()):
            return _read_captions(tree, suffixes, options, has_media=False)
    wanted = (
        ".json sidecars"
        if options.names_columns
        else ".txt captions, .json sidecars or class folders"
    )
    if options.template:
        wanted += " to fill the template from. A folder per class fills {label}"
    raise SourceError(f"{tree.root} holds no {wanted}. For a list of prompts, name the file.")


def _read_captions(
    tree: Tree, suffixes: tuple[str, ...], options: SourceOptions, *, has_media: bool
) -> Iterator[Event]:
    fields = None
    if suffixes == _JSON_SUFFIXES:
        names = (g.caption(suffixes) for g in tree.groups() if g.media or not has_media)
        sample = islice(filter(None, names), SAMPLE_RECORDS)
        fields = Fields([_load(tree, name, options)[0] for name in sample], options, str(tree.root))

    for group in tree.groups():
        name = group.caption(suffixes)
        if name is None:
            for media in group.media:
                yield Notice(media, f"Left out, since it has no {suffixes[0]} file beside it.")
            continue
        content, notices = _load(tree, name, options)
        yield from notices
        if isinstance(content, BadRow):
            yield content
            continue
        row = fields.read(content) if fields else Row(content.where, content.content)
        if has_media and not group.media:
            if isinstance(row, BadRow):
                yield Notice(name, "Left out, since it has neither a prompt nor a media file.")
                continue
            yield Notice(name, "No image or video has this caption's name.")
        yield from [row] if isinstance(row, BadRow) else group.rows(row)


def _load(tree: Tree, name: str, options: SourceOptions) -> tuple[Value | BadRow, list[Notice]]:
    try:
        file = TextFile.saved(tree.root / name, options)
        with file.open() as stream:
            text = stream.read(MAX_LINE_CHARACTERS)
    except NoRegionError:
        raise
    except (OSError, SourceError) as error:
        return BadRow(name, str(error)), []
    if len(text) == MAX_LINE_CHARACTERS:
        return BadRow(name, "The file is far too long to be a caption."), []
    is_json = name.lower().endswith(_JSON_SUFFIXES)
    content = parse_json(name, text) if is_json else Value(name, text.strip())
    return content, [replace(notice, where=name) for notice in file.notices]


def _read_classes(tree: Tree, template: str | None) -> Iterator[Event]:
    if template is None:
        template = DEFAULT_TEMPLATE
        message = f"Read as a folder per class, with the prompt {template!r}. See --template."
        yield Notice(tree.root.name, message)
    parsed = PromptTemplate(template, _CLASS_FIELD)
    if not parsed.fields:
        raise SourceError(f"The template {template!r} needs {{label}} where the class's name goes.")
    folders, files = tree.list_folder(tree.root)
    for name in filter(is_media, files):
        yield Notice(name, "Left out, since it is in no class's folder.")
    for class_id, label in enumerate(folders):
        values = {n: label.replace("_", " ") if n == "words" else label for n in parsed.fields}
        row = Row("", "", label=label, class_id=class_id, values=values, template=parsed)
        is_empty = True
        for group in tree.groups(f"{label}/", (tree.root.resolve(),)):
            if group.media:
                is_empty = False
                yield from group.rows(replace(row, where=group.media[0]))
        if is_empty:
            yield Notice(label, f"This folder has no images or videos, but is class {class_id}.")


def _stem(name: str) -> str:
    """`cat.png`, `cat.txt` and `cat.png.txt` all belong to `cat`."""
    stem = name.rpartition(".")[0] or name
    if not is_media(name) and is_media(stem):
        stem = stem.rpartition(".")[0]
    return compose_accents(stem)
