"""The frontend's handle on one engine's ranks. It holds their deadlines, and names a late one."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from queue import SimpleQueue
from typing import Any

from mmcore.child_process import describe_exit, ended_from_outside, send_setup
from mmcore.processes.launching import Launch
from mmcore.processes.messages import (
    Command,
    EngineCounters,
    EngineLoad,
    Failed,
    HeartbeatMessage,
    Ready,
    Report,
    Setup,
)
from mmcore.progress import showing_progress
from mmcore.step import WorkerInfo
from mmcore.worker.rank_info import OUT_OF_STEP, SERVING

_LEAST_START_SECONDS = 10
_LIBRARY_SECONDS = 60  # loading torch's libraries from a slow disk silences even the heartbeat
_GRACE_SECONDS = 1


class EngineLost(Exception):
    """The ranks have been stopped, because one failed, died or was stuck at `stage`."""

    def __init__(
        self, why: str, stage: str, *, reported: bool = False, killed: bool = False
    ) -> None:
        super().__init__(why)
        self.stage = stage
        self.reported = reported  # by the rank itself, with a remedy
        self.killed = killed  # from outside, which may have nothing to do with what it was doing


class EngineProcesses:
    def __init__(self, launch: Launch, setup: Setup) -> None:
        self._launch, self._ranks, self._setup = launch, launch.ranks, setup
        self.load, self.counters = EngineLoad(), EngineCounters()  # as last reported
        self._heartbeats = [HeartbeatMessage() for _ in self._ranks]
        self._last_seen = [time.monotonic() for _ in self._ranks]
        self._advanced, self._stalled_seconds = False, 0.0
        self._lost: EngineLost | None = None
        self._stopping = threading.RLock()
        self._outbox: SimpleQueue[Sequence[Command] | None] = SimpleQueue()
        try:
            for rank in self._ranks:
                send_setup(rank.channel, replace(setup, rank_info=rank.rank_info))
            threading.Thread(target=self._send_loop, name="mmcore-transmit", daemon=True).start()
            for follower in range(1, len(self._ranks)):
                threading.Thread(target=self._watch, args=(follower,), daemon=True).start()
        except BaseException:
            self.stop()
            raise

    @property
    def alive(self) -> bool:
        return not self._lost and all(rank.process.alive for rank in self._ranks)

    def wait_until_ready(self) -> WorkerInfo | None:
        with showing_progress(lambda: self._heartbeats[0].stage):
            ready: Ready = self._next_from_leader()
        return ready.worker

    def receive(self) -> Report:
        report: Report = self._next_from_leader()
        self.load, self.counters = report.load, report.counters
        return report

    def send(self, commands: Sequence[Command]) -> None:
        """Never blocks."""
        if commands:
            self._outbox.put(commands)

    def last_step(self) -> tuple[list[int], bool]:
        return self._ranks[0].process.last_step()

    def stop(self) -> None:
        self._stop_ranks(EngineLost("The engine was stopped.", SERVING))

    def _next_from_leader(self) -> Any:
        while isinstance(message := self._receive_from(0), HeartbeatMessage):
            moving, self._advanced = self._advanced or message.idle, False
            self._stalled_seconds = (
                0 if moving else self._stalled_seconds + self._setup.beat_seconds
            )
            if self._stalled_seconds > self._timeout(0):
                raise self._stop_ranks(self._timeout_error())
        self._stalled_seconds = 0
        return message

    def _watch(self, follower: int) -> None:
        with suppress(EngineLost):
            while True:
                self._receive_from(follower)

    def _receive_from(self, index: int) -> Any:
        starting = self._heartbeats[index].stage != SERVING
        try:
            message = self._ranks[index].channel.receive(
                self._timeout(index) + starting * _LIBRARY_SECONDS
            )
        except EOFError:
            with self._stopping:
                raise self._lost or self._stop_ranks(self._exit_error(index)) from None
        except TimeoutError:
            raise self._stop_ranks(self._timeout_error()) from None
        except Exception as error:
            raise self._drop_channel(error) from None
        self._last_seen[index] = time.monotonic()
        if isinstance(message, Failed):
            where = f"Rank {index}, in {message.stage}: " if len(self._ranks) > 1 else ""
            raise self._stop_ranks(EngineLost(where + message.why, message.stage, reported=True))
        if isinstance(message, HeartbeatMessage):
            self._heartbeats[index] = message
            self._advanced |= message.advanced
        elif isinstance(message, Ready):  # or start-up's long deadline holds until the next beat
            self._heartbeats[index] = HeartbeatMessage(SERVING)
        return message

    def _timeout(self, index: int) -> float:
        starting = self._heartbeats[index].stage != SERVING
        return max(self._setup.args.step_timeout, _LEAST_START_SECONDS if starting else 0)

    def _name(self, index: int) -> str:
        return f"Rank {index}" if len(self._ranks) > 1 else "The engine process"

    def _exit_error(self, index: int) -> EngineLost:
        """A rank that left because of the others is not the cause, if another has died too."""
        status = self._ranks[index].process.kill(_GRACE_SECONDS)
        if status == OUT_OF_STEP:
            for other, rank in enumerate(self._ranks):
                if rank.channel.is_closed() and rank.process.kill(_GRACE_SECONDS) != OUT_OF_STEP:
                    index, status = other, rank.process.kill()
        stage = self._heartbeats[index].stage
        how = "fell out of step with the others" if status == OUT_OF_STEP else describe_exit(status)
        why = f"{self._name(index)} {how}{'' if stage == SERVING else f', in {stage}'}."
        return EngineLost(why, stage, killed=ended_from_outside(status))

    def _drop_channel(self, error: Exception) -> EngineLost:
        """After half a message, as when memory runs out here, only a new channel is of use."""
        why = f"A message to or from the engine was lost: {error!r}."
        return self._stop_ranks(EngineLost(why, self._heartbeats[0].stage, killed=True))

    def _timeout_error(self) -> EngineLost:
        seconds, states = self._timeout(0), []
        for index, beat in enumerate(self._heartbeats):
            state = "is waiting" if beat.waiting or beat.idle else "is stuck"
            if time.monotonic() - self._last_seen[index] > seconds / 2:
                state = "is frozen"
            states.append(f"{self._name(index)} {state} in {beat.stage}.")
        why = f"No progress for {seconds:g} s. {' '.join(states)}"
        suspended = any(rank.process.suspended for rank in self._ranks)
        return EngineLost(why, self._heartbeats[0].stage, killed=suspended)

    def _stop_ranks(self, lost: EngineLost) -> EngineLost:
        """The first cause stands."""
        with self._stopping:
            if self._lost is None:
                self._lost = lost
                self._outbox.put(None)
                for rank in reversed(self._ranks):  # a follower would report the loss of rank 0
                    rank.process.kill()
                    rank.channel.close()
                self._launch.clean_up()
            return self._lost

    def _send_loop(self) -> None:
        try:
            while (commands := self._outbox.get()) is not None:
                self._ranks[0].channel.send(commands)
                del commands  # or their pixels would stay until the next ones come
        except EOFError:
            pass  # the reader finds out why
        except Exception as error:
            self._drop_channel(error)
