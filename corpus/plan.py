"""The rows of one run, kept in a temporary database so that memory does not grow with them."""

import json
import os
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ..text_encoders.errors import PromptError
from ..text_encoders.prompt import Tokens
from .ids import choose_split, file_stem, id_from_prompt
from .manifest import FILES_FOLDER, VERSION, Entry, format_entry
from .report import Report, progress_bar
from .settings import Selection, token_digest
from .sources import BadRow, Event, Notice, Row

Tokenizer = Callable[[str], Tokens]

_SCHEMA = """
CREATE TABLE ids (id TEXT PRIMARY KEY, place TEXT, uses INTEGER) WITHOUT ROWID;
CREATE TABLE items (file TEXT UNIQUE, digest TEXT, entry TEXT, is_missing INTEGER);
CREATE INDEX items_by_digest ON items (digest, is_missing);
CREATE TABLE jobs (digest TEXT, file TEXT, prompt TEXT, lettering TEXT, tokens INTEGER);
"""


class Job(NamedTuple):
    """One prompt to encode, for all the rows that have its tokens."""

    digest: str
    file: str
    prompt: str
    lettering: str  # a JSON list. It may have come from a column, not from the prompt
    tokens: int


class Plan:
    def __init__(self, source: Path, selection: Selection, report: Report) -> None:
        self._media_root = (source if source.is_dir() else source.parent).resolve()
        self._selection = selection
        self._report = report
        # The empty name asks for a file that SQLite deletes itself, even after `kill -9`.
        self._database = sqlite3.connect("")
        self._database.executescript(_SCHEMA)

    def close(self) -> None:
        self._database.close()

    def read(self, events: Iterable[Event], tokenize: Tokenizer) -> None:
        with progress_bar("Reading", None, "prompts") as progress:
            for event in events:
                if isinstance(event, Notice):
                    self._report.notice(event.where, event.message)
                elif isinstance(event, BadRow):
                    self._report.bad_row(event.where, event.message)
                else:
                    try:
                        self._add(event, tokenize)
                    except PromptError as error:
                        self._report.bad_row(event.where, str(error))
                    progress.update()

    def __len__(self) -> int:
        return int(self._database.execute("SELECT COUNT(*) FROM items").fetchone()[0])

    def lines(self) -> Iterator[str]:
        """The manifest's."""
        return (
            line for (line,) in self._database.execute("SELECT entry FROM items ORDER BY rowid")
        )

    def entries(self) -> Iterator[Entry]:
        return map(json.loads, self.lines())

    def files(self) -> Iterator[tuple[str, str]]:
        """Each row's file and digest."""
        return self._database.execute("SELECT file, digest FROM items ORDER BY rowid")

    def has_file(self, file: str) -> bool:
        query = "SELECT 1 FROM items WHERE file = ?"
        return self._database.execute(query, (file,)).fetchone() is not None

    def mark_missing(self, file: str) -> None:
        self._database.execute("UPDATE items SET is_missing = 1 WHERE file = ?", (file,))

    def missing_files(self, digest: str) -> Iterator[str]:
        query = "SELECT file FROM items WHERE digest = ? AND is_missing = 1"
        return (file for (file,) in self._database.execute(query, (digest,)))

    def missing_prompts(self) -> Iterator[Job]:
        """The first missing row of each digest, in the source's order."""
        query = """SELECT entry FROM items AS item WHERE is_missing AND rowid =
            (SELECT MIN(rowid) FROM items WHERE digest = item.digest AND is_missing = 1)
            ORDER BY rowid"""
        for (line,) in self._database.execute(query):
            entry: Entry = json.loads(line)
            length = entry["tokens"] + entry["glyph_tokens"]
            lettering = json.dumps(entry["lettering"])
            yield Job(entry["digest"], entry["file"], entry["prompt"], lettering, length)

    def schedule(self, jobs: Iterable[Job]) -> int:
        """Return the number of tokens to encode."""
        self._database.executemany("INSERT INTO jobs VALUES (?, ?, ?, ?, ?)", jobs)
        return int(self._database.execute("SELECT TOTAL(tokens) FROM jobs").fetchone()[0])

    def jobs(self) -> Iterator[Job]:
        return map(Job._make, self._database.execute("SELECT * FROM jobs ORDER BY rowid"))

    def _add(self, row: Row, tokenize: Tokenizer) -> None:
        row_id = self._claim_id(row)
        if row_id is None:
            return
        tokens = tokenize(row.prompt)
        length = tokens.qwen_count
        if length < self._selection.min_tokens:
            self._report.too_short += 1
            return
        if self._selection.max_tokens is not None and length > self._selection.max_tokens:
            self._report.too_long += 1
            return
        for notice in tokens.notices:
            self._report.prompt_notice(row.where, notice)
        entry = Entry(
            version=VERSION,
            id=row_id,
            prompt=row.prompt,
            file=f"{FILES_FOLDER}/{file_stem(row_id)}.safetensors",
            lettering=list(tokens.lettering),
            tokens=length + tokens.ending.padding,
            glyph_tokens=len(tokens.byt5_ids or ()),
            split=self._split(row, row_id),
            label=row.label,
            class_id=row.class_id,
            media=row.media and self._locate(row.media),
            notices=list(tokens.notices),
            digest=token_digest(tokens),
        )
        self._database.execute(
            "INSERT INTO items VALUES (?, ?, ?, 0)",
            (entry["file"], entry["digest"], format_entry(entry)),
        )

    def _claim_id(self, row: Row) -> str | None:
        """A source's own id may not repeat. One that we made up gets a number when it does."""
        first_choice = row_id = row.id or row.media or id_from_prompt(row.prompt)
        find = "SELECT place, uses FROM ids WHERE id = ?"
        while taken := self._database.execute(find, (row_id,)).fetchone():
            if row.id:
                self._report.bad_row(row.where, f"Duplicate id {row_id!r}, first at {taken[0]}.")
                return None
            self._database.execute("UPDATE ids SET uses = uses + 1 WHERE id = ?", (first_choice,))
            _, uses = self._database.execute(find, (first_choice,)).fetchone()
            row_id = f"{first_choice}-{uses}"
        self._database.execute("INSERT INTO ids VALUES (?, ?, 1)", (row_id, row.where))
        return row_id

    def _split(self, row: Row, row_id: str) -> str:
        share = self._selection.validation_share
        if share is None:
            return (row.split or "train").lower()
        # An image's captions stay together, and so do the repeats of a bare prompt.
        key = row.media or (row_id if row.id else row.prompt)
        return choose_split(key, share, self._selection.seed)

    def _locate(self, media: str) -> str:
        path = self._media_root / media
        return path.as_posix() if os.path.lexists(path) else media
