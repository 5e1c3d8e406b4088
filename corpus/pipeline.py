"""Bring an output folder up to date with a prompt collection."""

import sqlite3
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from ..text_encoders.engine.engine import pack
from .cluster import write_on_ray
from .errors import OutputError
from .export import Export, leftover_exports
from .output_folder import OutputFolder, check_folder, open_folder
from .plan import Job, Plan
from .ray_session import require_ray
from .report import Report, progress_bar
from .settings import Cluster, EncoderSettings
from .writer import Outcome, Writer


@dataclass(frozen=True)
class Destination:
    root: Path
    window: int  # prompts that are sorted by length together
    cluster: Cluster | None = None
    prune: bool = False


class Pipeline:
    def __init__(self, settings: EncoderSettings, destination: Destination, report: Report) -> None:
        """Refuses wrong weights and folders at once, before a long source is read."""
        if destination.cluster:
            require_ray()
        self._settings = settings
        self._destination = destination
        self._report = report
        self._writer = Writer(settings, destination.root)
        self.tokenize = self._writer.tokenize
        self._identity = self._writer.identity()
        check_folder(destination.root, self._identity)

    def run(self, plan: Plan) -> None:
        root = self._destination.root
        try:
            with open_folder(root, self._identity) as folder:
                folder.remember_media()
                self._find_missing(plan, folder)
                self._encode(plan, folder)
                folder.remove_partial_files()  # of killed runs and killed workers
                self._share(plan, folder)
                folder.write_manifest(plan.lines())
                if trainer := self._settings.trainer:
                    export = Export(trainer, self._settings.options.target, root, self._report)
                    export.run(root, plan.entries(), len(plan))
                self._tidy(plan, folder)
        except (OSError, sqlite3.OperationalError) as error:
            raise OutputError(
                f"Cannot write to {root}: {error}. Check its permissions and free space, and run "
                "the same command to resume."
            ) from error

    def _find_missing(self, plan: Plan, folder: OutputFolder) -> None:
        with progress_bar("Checking", len(plan), "files") as progress:
            for file, digest in plan.files():
                if folder.keep_or_claim(file, digest):
                    self._report.up_to_date += 1
                else:
                    plan.mark_missing(file)
                progress.update()
        folder.commit_claims()

    def _encode(self, plan: Plan, folder: OutputFolder) -> None:
        tokens = plan.schedule(job for job in plan.missing_prompts() if not folder.find(job.digest))
        if not tokens:
            return
        told: set[str] = set()
        # Time follows tokens, not prompts, and the longest go first.
        progress = progress_bar("Encoding", tokens, "tokens")
        with progress, closing(self._write(plan)) as outcomes:
            for outcome in outcomes:
                for notice in sorted(set(outcome.notices) - told):
                    self._report.notice("encoder", notice)
                    told.add(notice)
                self._report.encoded += outcome.prompts
                progress.set_postfix_str(f"{self._report.encoded:,} prompts", refresh=False)
                progress.update(outcome.tokens)

    def _write(self, plan: Plan) -> Generator[Outcome, None, None]:
        destination = self._destination
        batches = pack_batches(plan.jobs(), destination.window, self._settings.options.batch_tokens)
        if destination.cluster is None:
            return (self._writer.write(batch) for batch in batches)
        return write_on_ray(
            batches, self._settings, self._identity, destination.root, destination.cluster
        )

    def _share(self, plan: Plan, folder: OutputFolder) -> None:
        """Fill the rows whose tokens are those of a file that exists by now."""
        for job in plan.missing_prompts():
            path = folder.root / job.file
            original = path if path.exists() else folder.find(job.digest)
            if original is None:
                raise OutputError(f"{path} was written and is gone. Run the same command again.")
            self._report.shared += folder.share(original, plan.missing_files(job.digest))

    def _tidy(self, plan: Plan, folder: OutputFolder) -> None:
        # A bad row is still listed, and its files cannot be told from those of a deleted row.
        prunes = self._destination.prune and not self._report.bad_rows
        target = self._settings.options.target
        exports = leftover_exports(folder.root, target, plan.entries(), folder.earlier_media())
        for path in chain(folder.leftovers(plan.has_file), exports):
            if prunes:
                path.unlink()
                self._report.pruned += 1
            else:
                self._report.leftovers += 1
        if prunes:
            folder.forget_media()


def pack_batches(jobs: Iterator[Job], window: int, tokens: int) -> Iterator[list[Job]]:
    """Longest first within each window, so that a lack of memory shows at once."""
    while longest_first := sorted(islice(jobs, window), key=lambda job: -job.tokens):
        yield from pack(longest_first, lambda job: job.tokens, tokens)
