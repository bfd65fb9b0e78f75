"""What a frontend and its engine processes tell each other, besides requests and tokens."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from mmcore.args import EngineArgs
from mmcore.engine.request import EngineOutput, Request
from mmcore.family import Source
from mmcore.step import WorkerInfo
from mmcore.worker.rank_info import STARTING, RankInfo


@dataclass(frozen=True)
class Setup:
    args: EngineArgs
    source: Source | None  # None: only join the other ranks and test the connection
    predecessor: WorkerInfo | None = None
    rank_info: RankInfo = field(default_factory=RankInfo)

    @property
    def beat_seconds(self) -> float:
        return min(0.5, self.args.step_timeout / 8)


@dataclass(frozen=True)
class Ready:
    worker: WorkerInfo | None


@dataclass(frozen=True)
class Failed:
    stage: str
    why: str


@dataclass(frozen=True)
class HeartbeatMessage:
    stage: str = STARTING
    advanced: bool = False  # since the last one
    idle: bool = False
    waiting: bool = False  # for other ranks


class AddRequest(NamedTuple):
    request: Request
    log_id: str  # what log lines call it


class SetPaused(NamedTuple):
    """A paused caller's requests hold no slot and no blocks."""

    caller_id: int
    paused: bool


Command = AddRequest | SetPaused | int  # a number is the id of a request to drop


class EngineLoad(NamedTuple):
    """What an engine is using."""

    running: int = 0  # requests in its latest step
    kv_blocks: int = 0
    piece_rows: int = 0


class EngineCounters(NamedTuple):
    """What an engine has done since it started."""

    preemptions: int = 0
    piece_queries: int = 0
    piece_hits: int = 0
    encoder_seconds: float = 0.0
    drafts: int = 0  # these four are as in `DraftCounts`
    draft_tokens: int = 0
    accepted_tokens: int = 0
    accepted_by_position: Counter[int] = Counter()  # noqa: RUF012  # it adds up as numbers do


class Report(NamedTuple):
    """The figures travel with the tokens, so they are never behind an answer."""

    steps: list[list[EngineOutput]]
    started: Collection[int]  # requests whose first step is about to run
    load: EngineLoad
    counters: EngineCounters
