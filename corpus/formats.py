"""The kinds of source, apart from their readers, which ComfyUI's start need not import."""

FORMATS = ("auto", "text", "table", "pipe", "json", "captions", "classes")
QUOTINGS = ("auto", "csv", "none")

FORMAT_BY_SUFFIX = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".psv"), "table"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".xlsx", ".xlsm"), "workbook"),
    ".parquet": "parquet",
}
SUFFIXES = (*FORMAT_BY_SUFFIX, ".txt", ".md")
