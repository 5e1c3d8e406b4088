"""The one path that the nodes, the library and the command take."""

import time
from collections.abc import Sequence
from pathlib import Path

import torch

from ..cache import keys
from ..cache.keys import Route
from ..cache.store import DiskStore
from ..families import Taps
from .host import Host
from .kept import SharedBeginnings
from .lineup import Lineup
from .passes import Pass
from .plan import Plan, Planner
from .result import Encoding, encodings_of
from .work import Request, Work


class Engine:
    def __init__(self, lineup: Lineup, store: DiskStore | None, prepared_folder: Path) -> None:
        self.lineup, self.store, self.prepared_folder = lineup, store, prepared_folder
        self.beginnings = SharedBeginnings(store)
        self._planner = Planner(lineup, prepared_folder)

    def encode(
        self, requests: Sequence[Request], host: Host, taps: Taps | None = None
    ) -> list[Encoding]:
        """Look up, plan, run, store. `taps` overrules the target's."""
        started = time.perf_counter()
        work = self.lineup.divide(requests, host, taps)
        self._look_up(work, self._planner.foresee(host))
        work.needs_tower = not all(
            self.beginnings.has_seen(j.pictures) for j in work.text.missing()
        )
        plan = None
        while work.passes():
            plan = self._planner.settle(work, host, failed=plan)
            self._look_up(work, [plan.route])  # it may have taken one that was not foreseen
            try:
                self._run_and_store(work, plan)
            except Exception as error:
                if not plan.has_fallback(error):
                    raise
        return encodings_of(work, plan, time.perf_counter() - started)

    def _look_up(self, work: Work, routes: Sequence[Route]) -> None:
        packings = (True, False) if work.is_batch else (False,)
        for share in work.shares:
            for job in share.missing():
                if self.store is not None and job.key is not None:
                    candidates = dict.fromkeys(
                        keys.of_result(job.key, share.along(route), packed)
                        for route in routes
                        for packed in packings
                    )
                    if entry := next(filter(None, map(self.store.get, candidates)), None):
                        job.result, job.cached = entry["result"], True

    def _run_and_store(self, work: Work, plan: Plan) -> None:
        host, passes = plan.host, work.passes()
        steps = sum(share.taps.blocks[-1] for share, _ in passes)
        computing = plan.computing(self.lineup.residences)
        with computing, host.progress(steps) as advance, torch.no_grad():
            for share, jobs in passes:
                one = Pass(share, plan, advance, self.beginnings, self.lineup.tower)
                is_packed = len(jobs) > 1 and not one.is_repeatable
                for job, result in zip(jobs, one.run(jobs), strict=True):
                    job.result = result[None].contiguous()
                    if self.store is not None and job.key is not None:
                        key = keys.of_result(job.key, share.along(plan.route), is_packed)
                        self.store.put(key, {"result": job.result})
