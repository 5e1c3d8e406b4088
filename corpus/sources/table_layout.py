"""Work out a table's delimiter, header and quoting before its rows are read."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

from ..errors import SourceError
from .cells import Record, cell_text, is_quoted, needs_quotes, split_records
from .columns import Columns, find_columns, header_score, numbered_columns
from .headers import likeliest_header, real_header
from .records import MAX_TITLE_ROWS, SourceOptions, at_line, looks_like_id, require_no_columns
from .text_files import Line, TextFile, is_blank

_SAMPLE_LINES = 100
_DELIMITERS = ",;\t|"
_SEPARATOR_HINT = re.compile(r'"?sep=([,;\t|])"?\s*', re.IGNORECASE)  # Excel's own first line
_NAME_THEN_PHRASE = re.compile(r"[\w.-]+\|[^|\s]+ [^|]+")  # `red_fox|A red fox`
_PROSE_DELIMITER = re.compile(r"[,;] ")


@dataclass(frozen=True)
class Layout:
    delimiter: str
    first_line: int  # of the data
    width: int | None  # None for `id|...|text`, whose rows may differ
    columns: Columns
    header: Record | None = None
    title_lines: int = 0


def find_layout(file: TextFile, options: SourceOptions) -> Layout:
    sample = list(islice((line for line in file.lines() if not is_blank(line[1])), _SAMPLE_LINES))
    delimiters = (
        "\t,;|" if file.path.suffix.lower() in (".tsv", ".tab", ".txt", "") else _DELIMITERS
    )
    if sample and (hint := _SEPARATOR_HINT.fullmatch(sample[0][1])):
        delimiters, sample = hint[1], sample[1:]
    if not sample:
        raise SourceError(f"{file.path.name} is empty.")

    piped = [line for line in sample if "|" in line[1]]
    is_piped = options.format == "pipe" or ("|" in delimiters and 2 * len(piped) > len(sample))
    headers = []
    if options.has_header and is_piped and piped:
        # A caption's tags may include "text", so only these lines can be a header.
        above = sample[: sample.index(piped[0])]
        headers = [*_headers(piped[:1], "|", options), *_headers(above, delimiters, options)]
    elif options.has_header:
        headers = list(_headers(sample, delimiters, options))

    if headers:
        _, delimiter, header = max(headers, key=lambda candidate: candidate[0])
        header = _reconsidered(header, sample, delimiter, file, options)
    elif is_piped and not options.column and not options.column_fields:
        require_no_columns(options, file.path.name)
        _require_ids(file, piped, options)
        first_line = (piped or sample)[0][0]
        titles = sum(number < first_line for number, _ in sample)
        ends = (text.rstrip().endswith("|") and text.count("|") > 1 for _, text in piped)
        columns = Columns(prompt=-2 if piped and all(ends) else -1, id=0)
        return Layout("|", first_line, None, columns, title_lines=titles)
    else:
        delimiter = "|" if is_piped else max(delimiters, key=lambda d: _regularity(sample, d))
        header = _first_full_record(sample, delimiter, file)
        if options.has_header and _regularity(sample, delimiter) and not options.numbers_columns:
            header = _reconsidered(None, sample, delimiter, file, options)

    where = at_line(file.path, header.number)
    titles = sum(number < header.number for number, _ in sample)
    if not options.has_header:
        columns = numbered_columns(len(header.cells), options, where)
        return Layout(delimiter, sample[0][0], len(header.cells), columns)

    try:
        columns = find_columns(names_of(header, delimiter), options, where)
    except SourceError as error:
        if headers:
            raise
        raise SourceError(f"{error} If that line is not a header, pass --no-header.") from None
    first_line = header.number + 1 + sum(cell.count("\n") for cell in header.cells)
    rows = list(
        split_records((line for line in sample if line[0] >= first_line), delimiter, "auto")
    )
    width = len(header.cells)
    if rows and all(len(row.cells) == width + 1 and not row.cells[-1].strip() for row in rows):
        width += 1  # an exporter that ends every row but the header with a delimiter
    return Layout(delimiter, first_line, width, columns, header, titles)


def data_records(file: TextFile, layout: Layout, quoting: str) -> Iterator[Record]:
    lines = (line for line in file.lines() if line[0] >= layout.first_line)
    return split_records(lines, layout.delimiter, quoting)


def find_quoting(file: TextFile, layout: Layout) -> tuple[str, bool]:
    """Decide if the marks around a cell such as "OPEN" are CSV's, and say whether that is sure.

    The rest of the file tells: a CSV writer doubles every mark in the text, and a person does not.
    """
    if layout.header and any(is_quoted(cell.strip()) for cell in layout.header.cells):
        return "csv", True
    seen: Counter[str] = Counter()
    for record in data_records(file, layout, "auto"):
        prompt_place = layout.columns.prompt % len(record.cells)
        for place, cell in enumerate(map(str.strip, record.cells)):
            if not is_quoted(cell):
                seen["typed marks"] += '"' in cell
                seen["bare commas"] += "," in cell
                seen["bare prompts"] += place == prompt_place and cell != ""
            elif needs_quotes(cell, layout.delimiter):
                seen["escaped"] += cell != '""'
            elif place == layout.columns.id != prompt_place:
                seen["escaped"] += 1
            else:
                seen["quoted commas" if "," in cell else "quoted plain"] += 1

    # A writer quotes every prompt, or else only those that need it.
    is_consistent = not (seen["quoted plain"] and seen["bare prompts"])
    if seen["escaped"] and not seen["typed marks"]:
        return "csv", is_consistent
    if layout.delimiter in ",;":
        if not seen["typed marks"]:
            return "csv", is_consistent
        return "csv" if seen["escaped"] else "auto", False
    # In a tab-separated file, Excel quotes exactly the cells that hold a comma.
    is_like_excel = seen["quoted commas"] > 1 and not (
        seen["typed marks"] or seen["bare commas"] or seen["quoted plain"]
    )
    if layout.delimiter == "\t" and is_like_excel:
        return "csv", False
    return "auto", bool(seen["typed marks"]) and not seen["escaped"]


def _require_ids(file: TextFile, piped: list[Line], options: SourceOptions) -> None:
    """`a fox | cinematic | 8k` is one prompt, and taking its last cell would lose the fox."""
    if options.format == "pipe" or file.path.name.lower().startswith("metadata"):
        return
    ids = [text.partition("|")[0].strip(' "') for _, text in piped]
    likely = (
        looks_like_id(id_) or _NAME_THEN_PHRASE.fullmatch(text)
        for id_, (_, text) in zip(ids, piped, strict=True)
    )
    if 2 * sum(map(bool, likely)) <= len(ids):
        raise SourceError(
            f"{at_line(file.path, piped[0][0])} has pipes, but no header, and {ids[0][:40]!r} does "
            "not look like an id. Pass --format text if each line is one prompt, or --format pipe "
            "if the prompt is the last cell."
        )


def names_of(record: Record, delimiter: str) -> list[str]:
    return [cell_text(cell, delimiter, "csv") for cell in record.cells]


def _reconsidered(
    header: Record | None,
    sample: list[Line],
    delimiter: str,
    file: TextFile,
    options: SourceOptions,
) -> Record:
    """The header in the light of the rows around it."""
    typed = {record.number: record for record in split_records(sample, delimiter, "auto")}
    typed |= {header.number: header} if header else {}
    top = {number: replace(row, cells=names_of(row, delimiter)) for number, row in typed.items()}
    rows = list(top.values())
    found = (
        real_header(top[header.number], rows, file.path.name, options)
        if header
        else likeliest_header(rows)
    )
    return typed[found.number]


def _headers(
    lines: list[Line], delimiters: str, options: SourceOptions
) -> Iterator[tuple[tuple[int, ...], str, Record]]:
    """Each delimiter's rows that name a prompt column, with how well they do."""
    if options.column and options.column.isdecimal():
        return
    for delimiter in delimiters:
        widest = previous_line = 0
        for rows_above, record in enumerate(split_records(lines, delimiter, "auto")):
            names = names_of(record, delimiter)
            width = sum(map(bool, names))
            score = header_score(names, options)
            # Folding drops punctuation, so `prompt;;` would pass for a name under any delimiter.
            is_unsplit = len(names) == 1 and any(other in names[0] for other in _DELIMITERS)
            # Among rows of data, a lone "text" is a caption's tag rather than a column's name.
            is_set_apart = widest <= 1 or widest < width or record.number > previous_line + 1
            is_on_top = is_set_apart and rows_above <= MAX_TITLE_ROWS
            if score and not is_unsplit and (score[0] or is_on_top):
                yield score, delimiter, record
            widest, previous_line = max(widest, width), record.number


def _regularity(sample: list[Line], delimiter: str) -> int:
    """How many lines agree on a number of cells above one, not counting commas of prose."""
    lines = [(number, _PROSE_DELIMITER.sub(" ", text)) for number, text in sample]
    widths = Counter(len(record.cells) for record in split_records(lines, delimiter, "auto"))
    return max((count for width, count in widths.items() if width > 1), default=0)


def _first_full_record(sample: list[Line], delimiter: str, file: TextFile) -> Record:
    """The first row that is as wide as most, which passes over a title."""
    records = list(split_records(sample, delimiter, "auto"))
    if not records:
        raise SourceError(f"{file.path.name} is empty.")
    if not _regularity(sample, delimiter) and len(records[0].cells) > 1:
        return Record(records[0].number, [delimiter.join(records[0].cells)])
    filled = [sum(bool(cell.strip()) for cell in record.cells) for record in records]
    usual = min(Counter(filled).most_common(1)[0][0], 2)
    return next(record for record, count in zip(records, filled, strict=True) if count >= usual)
