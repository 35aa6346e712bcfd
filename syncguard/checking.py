"""One check: snapshot, replays, rollback."""

from __future__ import annotations

import gc
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from syncguard import parallel
from syncguard.device import health, scrub
from syncguard.device.plans import Plan, Trace
from syncguard.findings import Finding
from syncguard.options import Options
from syncguard.races.replay import Replayer
from syncguard.races.search import Knowledge, Search
from syncguard.state.batches import PrivateBatch
from syncguard.state.isolation import DeferredSignals
from syncguard.state.snapshot import CannotReplay, Snapshot, walk_from
from syncguard.state.walk import Walk
from syncguard.steps import Step
from syncguard.survey import Survey, take_survey
from syncguard.syncs.listing import SyncLister
from syncguard.team import Team

OUT_OF_MEMORY = "there is not enough free GPU memory"
_MOST_RACES = 3


@dataclass
class LoopMemory:
    """What one loop's checks hand on to the next."""

    knowledge: Knowledge = field(default_factory=Knowledge)
    syncs: SyncLister = field(default_factory=SyncLister)
    has_run: bool = False
    snapshot_on_host: bool = False


@dataclass
class Result:
    batch: Any
    """For the real step: the loader's, or the saved copy if someone has since written to that."""
    skipped: str = ""
    findings: list[Finding] = field(default_factory=list)
    changed_fields: list[str] = field(default_factory=list)
    survey: Survey | None = None
    trace: Trace = field(default_factory=Trace)
    method: str = ""
    values: int = 0
    snapshot_bytes: int = 0
    walk: Walk | None = None


@dataclass
class Check:
    step: Step
    options: Options
    memory: LoopMemory
    team: Team
    wants_survey: bool
    on_replay: Callable[[Plan], None]
    _device: torch.device | None = None

    def run(self, batch: Any, signals: DeferredSignals) -> Result:
        result, private = Result(batch), None
        try:
            if reason := self.step.runner.obstacle():
                raise CannotReplay(reason)
            private = PrivateBatch(batch)
            with self.step.runner.checking(private.batch):
                self._replay(private, signals, result)
        except CannotReplay as skip:
            result.skipped = str(skip)
        except torch.OutOfMemoryError:
            result.skipped, self.memory.snapshot_on_host = OUT_OF_MEMORY, True
        finally:
            self._leave_nothing_behind(result.skipped == OUT_OF_MEMORY)
        if result.skipped:
            self.team.skip(result.skipped)
        if private is not None and result.skipped != OUT_OF_MEMORY:
            result.changed_fields = private.changed_fields()
            result.batch = private.batch if result.changed_fields else batch
        return result

    def _replay(self, private: PrivateBatch, signals: DeferredSignals, result: Result) -> None:
        runner, memory = self.step.runner, self.memory
        roots = {**runner.roots(), "watch": self.options.watch, "batch": private.batch}
        result.walk = walk = walk_from(roots)
        trains = runner.loop == "train" or (runner.guesses_loop and not memory.has_run)
        if reason := parallel.obstacle(walk.modules, trains):
            raise CannotReplay(reason)
        snapshot = Snapshot(walk, private.loader_storages, memory.snapshot_on_host)
        result.snapshot_bytes = snapshot.device_bytes
        replayer = Replayer(self.step, private.batch, snapshot, self.team, signals, self.on_replay)
        try:
            replayer.start(any(self.team.share(not memory.has_run)), memory.knowledge.pinned_blocks)
            self._device, result.method = replayer.device, replayer.method
            self._search(replayer, private, result)
        finally:
            replayer.close()

    def _search(self, replayer: Replayer, private: PrivateBatch, result: Result) -> None:
        for _ in range(_MOST_RACES if self.team.size == 1 else 1):
            search = Search(replayer, self.memory.knowledge, self.options.provoke)
            if (finding := search.run()) is None:
                break
            result.findings.append(finding)
        result.trace, result.values = search.reference.trace, len(search.reference.values.names)
        lists_syncs = self.memory.syncs.has_news(search.normal.trace)
        with replayer.phase():
            if lists_syncs or self.wants_survey or private.changed_fields():
                result.survey = take_survey(replayer, private)
        if result.survey is not None and lists_syncs:
            result.findings += self.memory.syncs.list(
                result.survey, search, replayer, self.memory.knowledge, self.options.provoke
            )

    def _leave_nothing_behind(self, ran_out: bool) -> None:
        """The snapshot is gone by now, so that its memory is scrubbed with the rest."""
        if health.crash(self._device) is not None:
            return
        if ran_out:
            gc.collect()
            torch.cuda.empty_cache()
        elif self._device is not None:
            scrub.scrub(self._device, self.memory.knowledge.pinned_blocks)
