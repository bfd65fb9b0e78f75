"""Measures what drafts earn and what they cost. Times are in steps without drafts."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

# An estimate that is not measured drifts back to its hopeful prior, until it is tried again.
_FORGETTING = 0.998
_DRAFT_STEP = 0.25
_LARGEST_SURPRISE, _LONGEST_DRAFT = 0.3, 0.7  # a step may have been held up by anything
_LOSS, _STEPS_BETWEEN_TRIES = 1.01, 16


@dataclass
class _Estimate:
    prior: float
    value: float
    weight: float = 3.0  # of what it has seen, in measurements
    measured_at: int = 0

    def at(self, now: int) -> float:
        kept = _FORGETTING ** (now - self.measured_at)
        return self.prior + (self.value - self.prior) * kept

    def add(self, value: float, now: int, memory: float) -> None:
        self.value, self.measured_at = self.at(now), now
        self.weight = min(self.weight + 1, memory)
        self.value += (value - self.value) / self.weight


class Chances:
    """How often each kind of guess is right, if those before it were."""

    def __init__(self) -> None:
        self.now = 0
        self._kinds: dict[Hashable, _Estimate] = {}

    def of(self, kind: Hashable, prior: float) -> float:
        if kind not in self._kinds:
            self._kinds[kind] = _Estimate(prior, prior)
        return self._kinds[kind].at(self.now)

    def note(self, kind: Hashable, right: bool) -> None:
        self._kinds[kind].add(right, self.now, memory=64)


class Costs:
    """For batches of `fewest` requests or somewhat more. Its unit is a step of that many rows.

    `free_rows` take about as long as reading the weights.
    """

    def __init__(self, fewest: int, free_rows: int) -> None:
        self.step_seconds = 0.0
        self._fewest, self._now = fewest, 0
        self._row = _Estimate(1 / (free_rows + fewest), 1 / (free_rows + fewest))
        draft_step = _DRAFT_STEP + (fewest - 1) * self._row.prior  # its rows cost as much
        self._draft_step = _Estimate(draft_step, draft_step)
        self._usual_rows, self._spread = 0.0, 1.0
        self._tokens = self._time = 1.0  # of a recent round, for each request

    @property
    def row(self) -> float:
        """What one more row adds to a step."""
        return self._row.at(self._now)

    @property
    def draft_step(self) -> float:
        return self._draft_step.at(self._now)

    @property
    def rests(self) -> bool:
        """While rounds are slower than plain steps, most steps do not even look for drafts."""
        return self._time > self._tokens * _LOSS and self._now % _STEPS_BETWEEN_TRIES > 0

    def length(self, rows: int) -> float:
        return 1 + self.row * (rows - self._fewest)

    def token_worth(self, requests: int) -> float:
        """The time that one more token saves: what a token takes now, with the drafts in use."""
        return min(1.0, self._time / self._tokens) * self.length(requests) / requests

    def note_untimed_step(self) -> None:
        self._now += 1

    def note_step(self, rows: int, seconds: float) -> None:
        """Fits a line to the times. The machine's speed drifts, but the slope's share does not."""
        self._now += 1
        row, length, extra_rows = self.row, self.length(rows), rows - self._fewest
        self.step_seconds = self.step_seconds or seconds / length
        surprise = seconds / (self.step_seconds * length) - 1
        if surprise < -0.5:  # what it went by was an outlier, or a far longer context
            self.step_seconds, surprise = seconds / length, 0.0
        surprise = max(-_LARGEST_SURPRISE, min(_LARGEST_SURPRISE, surprise))
        self.step_seconds *= 1 + 0.2 * surprise
        unusual = extra_rows - self._usual_rows
        self._usual_rows += 0.2 * unusual
        self._spread += 0.05 * (unusual**2 - self._spread)
        if extra_rows or self._usual_rows > 0.1:
            slope = row + surprise * length * unusual / max(1.0, self._spread, unusual**2 / 4)
            self._row.add(max(slope, -row), self._now, memory=32)
            self._row.value = max(self._row.value, self._row.prior / 8)

    def note_draft_step(self, seconds: float) -> None:
        if self.step_seconds:
            share = min(seconds / self.step_seconds, 2 * self.draft_step)
            self._draft_step.add(share, self._now, memory=16)

    def note_round(self, requests: int, tokens: int, rows: int, drafting_seconds: float) -> None:
        drafting = min(drafting_seconds / self.step_seconds, (rows - requests + 1) * _LONGEST_DRAFT)
        time = (self.length(rows) + drafting) / self.length(requests)
        self._tokens += (tokens / requests - self._tokens) / 16
        self._time += (time - self._time) / 16
