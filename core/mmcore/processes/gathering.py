"""Says how long an engine on a CPU may keep tokens back, so as to send several steps' at once.

The frontend spends about a millisecond on a report, since each step has emptied the processor's
caches. Meanwhile the model's threads all wait for the one whose core it took.
"""

from __future__ import annotations

_FEW_STEPS, _FEW_STEPS_SECONDS = 3, 0.04  # too short for a reader to notice
_SECONDS_PER_STREAM, _MOST_SECONDS = 0.004, 0.06


def may_gather(streams: int, steps: int, seconds: float) -> bool:
    """`steps` have not been sent yet, and the last report was so many `seconds` ago."""
    if steps < _FEW_STEPS and seconds < _FEW_STEPS_SECONDS:
        return streams > 0
    return seconds < min(_MOST_SECONDS, _SECONDS_PER_STREAM * (streams - 1))
