"""`glyph-encoder encode`: turn a prompt collection into a folder of conditioning files."""

import argparse
import sys
from contextlib import closing
from functools import partial
from pathlib import Path

from ..corpus.errors import OutputError, SourceError
from ..corpus.formats import FORMATS, QUOTINGS
from ..corpus.manifest import MANIFEST_NAME, RECORD_NAME, own_paths
from ..corpus.plan import Plan, Tokenizer
from ..corpus.report import Report
from ..corpus.settings import Cluster, EncoderSettings, Selection
from ..corpus.sources import SourceOptions, read_source
from ..corpus.trainers import TRAINERS
from ..text_encoders.errors import GlyphEncoderError
from ..text_encoders.options import DEVICES, PRECISIONS, Options
from ..text_encoders.prompt import RULES, TARGETS
from . import AddParser

_NOTICES_SHOWN = 20


class _StoreRules(argparse.Action):
    """An export has another default, and the flag overrules both."""

    def __call__(
        self,
        parser: object,
        namespace: argparse.Namespace,
        values: object,
        option_string: object = None,
    ) -> None:
        namespace.rules = namespace.export_rules = values


def register(add_parser: AddParser) -> None:
    parser = add_parser(
        "encode",
        help="encode a collection of prompts into a folder",
        description="Write one conditioning file a prompt, and a manifest. The same command "
        "resumes a run that was stopped.",
        epilog="Exit status: 0 all done, 1 done but for bad rows, 2 stopped by an error, "
        "130 interrupted.",
    )
    parser.set_defaults(run=run, export_rules="vendor")
    add = parser.add_argument
    add("source", type=Path, metavar="SOURCE", help="a list, a table, a JSON file or a folder")
    add("--out", type=Path, metavar="DIR", help="the folder to write")
    add("--dry-run", action="store_true", help="only show notices and statistics; needs no weights")
    add("--list", action="store_true", help="print the manifest's lines")
    add("--prune", action="store_true", help="delete the files and exports of unlisted rows")
    add("--export", choices=TRAINERS, help="also write this trainer's cache")
    _add_encoder_flags(parser)
    _add_source_flags(parser)
    _add_selection_flags(parser)
    _add_work_flags(parser)


def _add_encoder_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("encoder").add_argument
    add("--qwen", type=Path, metavar="FILE", help="the target's Qwen weights")
    add("--byt5", type=Path, metavar="FILE", help="the Glyph-ByT5 weights, which read lettering")
    choices = {"target": TARGETS, "precision": PRECISIONS, "device": DEVICES}
    for name, values in choices.items():
        add(f"--{name}", choices=values, default=next(iter(values)), help="default: %(default)s")
    rules_help = "default: %(default)s, or vendor with --export"
    add("--rules", action=_StoreRules, choices=RULES, default=RULES[0], help=rules_help)


def _add_source_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reading the source").add_argument
    add("--format", choices=FORMATS, default="auto", help="default: by suffix and content")
    add("--column", "--field", metavar="NAME", help="the prompt's column or JSON field")
    add("--id-column", metavar="NAME", help="the id's column or JSON field")
    add("--no-header", action="store_true", help="the table has none; columns are 1, 2, ...")
    add("--sheet", metavar="NAME", help="the workbook's sheet to read")
    add("--region", metavar="CODE", help="the file's country, such as GB (default: this PC's)")
    add("--encoding", help="of the text, such as cp1251 (default: Unicode, or else the region's)")
    add("--quoting", choices=QUOTINGS, default="auto", help="whether marks around a cell are CSV's")
    add("--template", help="a prompt with {column}, {caption} or a class's {label} to fill in")
    add("--lettering-column", metavar="NAME", help="the column that replaces a prompt's quotes")


def _add_selection_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("choosing rows").add_argument
    add("--min-tokens", type=int, default=0, metavar="N", help="drop shorter prompts")
    add("--max-tokens", type=_positive, metavar="N", help="drop longer prompts")
    add("--validation", type=_share, metavar="SHARE", help="the validation split's, such as 0.05")
    add("--seed", type=int, default=0, help="of the split (default: %(default)s)")


def _add_work_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("sharing out the work").add_argument
    for flag, default, meaning in (
        ("--batch-tokens", 2048, "tokens in a batch"),
        ("--window", 1024, "prompts sorted by length together"),
    ):
        add(flag, type=_positive, default=default, metavar="N", help=f"{meaning} ({default})")
    add("--ray", action="store_true", help="run on Ray Data, started on this machine")
    add("--ray-address", metavar="ADDRESS", help="run on this Ray cluster instead")
    add("--workers", type=_positive, metavar="N", help="Ray's (default: one a GPU, or one a node)")


def run(arguments: argparse.Namespace) -> int:
    rules = arguments.export_rules if arguments.export else arguments.rules
    trainer = TRAINERS.get(arguments.export)
    report = Report(notice_limit=None if arguments.dry_run else _NOTICES_SHOWN)
    if trainer and not arguments.qwen and (arguments.source / RECORD_NAME).is_file():
        from ..corpus.export import export_encoded

        export_encoded(arguments.source, trainer, rules, arguments.out, report, arguments.dry_run)
        print("\n".join(report.events()))
        return 1 if report.bad_rows else 0

    _check_flags(arguments)
    choices = arguments.target, rules, arguments.precision, arguments.device
    options = Options(*choices, arguments.batch_tokens)
    settings = EncoderSettings(arguments.qwen, arguments.byt5, options, trainer)
    selection = Selection(
        arguments.min_tokens, arguments.max_tokens, arguments.validation, arguments.seed
    )
    with closing(Plan(arguments.source, selection, report)) as plan:
        if arguments.dry_run:
            # With no weights named at all, show what both encoders would get.
            has_byt5 = arguments.byt5 is not None or arguments.qwen is None
            _read(arguments, plan, partial(settings.tokenize, has_byt5=has_byt5), report)
        else:
            _encode(arguments, settings, plan, report)
        if trainer and arguments.dry_run:
            from ..corpus.export import Export

            export = Export(trainer, arguments.target, arguments.out or Path(), report)
            export.run(None, plan.entries(), len(plan))
        if arguments.list:
            sys.stdout.writelines(f"{line}\n" for line in plan.lines())
        print(report.summary(plan.entries()), file=sys.stderr if arguments.list else sys.stdout)
    return 1 if report.bad_rows else 0


def _check_flags(arguments: argparse.Namespace) -> None:
    if not arguments.dry_run and not (arguments.qwen and arguments.out):
        raise GlyphEncoderError("encode needs --qwen FILE and --out DIR, or else --dry-run.")
    if arguments.export:
        target = TRAINERS[arguments.export].cache_for(arguments.target).target
        if target.reads_lettering and arguments.qwen and not arguments.byt5:
            raise GlyphEncoderError(f"{arguments.export} trains on lettering too. Add --byt5 FILE.")
    if arguments.max_tokens is not None and arguments.min_tokens > arguments.max_tokens:
        raise GlyphEncoderError("--min-tokens is above --max-tokens, which no prompt can meet.")
    if arguments.workers and not (arguments.ray or arguments.ray_address):
        raise GlyphEncoderError("--workers counts Ray's workers. Add --ray or --ray-address.")
    if arguments.out and arguments.source.resolve() == (arguments.out / MANIFEST_NAME).resolve():
        raise OutputError("The manifest would replace the source. Choose another --out.")


def _read(arguments: argparse.Namespace, plan: Plan, tokenize: Tokenizer, report: Report) -> None:
    options = SourceOptions(
        format=arguments.format,
        column=arguments.column,
        id_column=arguments.id_column,
        has_header=not arguments.no_header,
        encoding=arguments.encoding,
        quoting=arguments.quoting,
        template=arguments.template,
        lettering_column=arguments.lettering_column,
        sheet=arguments.sheet,
        region=arguments.region,
    )
    excluded = own_paths(arguments.out) if arguments.out else []
    plan.read(read_source(arguments.source, options, excluded), tokenize)
    if not len(plan):
        reasons = "; ".join(report.events()) or "It has no prompts"
        raise SourceError(f"{arguments.source} leaves nothing to encode. {reasons}.")


def _encode(
    arguments: argparse.Namespace, settings: EncoderSettings, plan: Plan, report: Report
) -> None:
    from ..corpus.pipeline import Destination, Pipeline

    uses_ray = arguments.ray or arguments.ray_address
    cluster = Cluster(arguments.ray_address, arguments.workers) if uses_ray else None
    destination = Destination(arguments.out, arguments.window, cluster, arguments.prune)
    pipeline = Pipeline(settings, destination, report)
    _read(arguments, plan, pipeline.tokenize, report)
    try:
        pipeline.run(plan)
    except KeyboardInterrupt:
        print("Interrupted. The same command carries on from here.", file=sys.stderr)
        raise


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _share(text: str) -> float:
    try:
        share = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        share = -1
    if not 0 <= share <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a share, such as 0.05 or 5%")
    return share
