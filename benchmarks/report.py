"""Turns a race's results into ratios, tables and a chart."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape
from statistics import median

from race import Result

OURS, OURS_INT8 = "mmcore", "mmcore int8"

Results = dict[str, dict[str, list[Result]]]  # by row, then by server


@dataclass(frozen=True)
class Row:
    label: str
    field: str
    more_is_better: bool = False
    target: float | None = None
    int8_target: float | None = None


ROWS = {
    "photo": Row("photo: first token, s", "ttft_s", False, 1.3, 1.8),
    "captions": Row("captions: images/min", "images_per_min", True, 1.3, 1.8),
    "text_1": Row("text_1: tokens/s", "output_tok_s", True, 1.7, 2),
    "text_16": Row("text_16: tokens/s", "output_tok_s", True, 2.5, 2.5),
    "follow_up": Row("follow_up: first token, s", "ttft_s", False, 1.5),
    "same_image": Row("same_image: first token, s", "ttft_s", False, 1.3),
    "stall": Row("stall: longest gap, s", "max_gap_s", False, 8),
    "launch": Row("launch to first answer, s", "seconds"),
    "memory": Row("peak memory, GiB", "gibibytes", False, 1),
}


class Report:
    """Figures are medians over the rounds. A ratio above 1 means that mmcore is ahead."""

    def __init__(self, results: Results, peers: Sequence[str], quantised: Sequence[str]) -> None:
        self._results = results
        self._rivals = {OURS: peers, OURS_INT8: [*peers, *quantised]}
        self._names = [OURS, OURS_INT8, *peers, *quantised]
        self._rows = [row for row in ROWS if row in results]

    def figure(self, row: str, server: str, field: str | None = None) -> float | None:
        field = field or ROWS[row].field
        runs = self._results.get(row, {}).get(server, [])
        # A stream that ended before the photo was answered says nothing about gaps.
        values = [run[field] for run in runs if field in run and run.get("overlapped", True)]
        return median(values) if values else None

    def ratio(self, row: str, ours: str) -> float | None:
        own, figures = self.figure(row, ours), (self.figure(row, p) for p in self._rivals[ours])
        if not (own and (peers := [figure for figure in figures if figure])):
            return None
        return own / max(peers) if ROWS[row].more_is_better else min(peers) / own

    def tables(self) -> str:
        figures = [
            [ROWS[row].label, *(_number(self.figure(row, name)) for name in self._names)]
            for row in self._rows
        ]
        ratios = [
            [
                row,
                _against(self.ratio(row, OURS), ROWS[row].target),
                _against(self.ratio(row, OURS_INT8), ROWS[row].int8_target),
            ]
            for row in self._rows
        ]
        titles = ["", "16 bits, over the best 16-bit peer", "int8, over the best peer"]
        parts = _table(["", *self._names], figures), _table(titles, ratios), self._shares()
        return "\n\n".join(parts)

    def _shares(self) -> str:
        stalled = self.figure("stall", OURS, "photo_ttft_s")
        changed, new = (self.figure("screenshots", OURS, f) for f in ("ttft_s", "new_ttft_s"))
        launch = self.figure("launch", OURS)
        shares = [
            ("a photo beside a stream, of one alone", stalled, self.figure("photo", OURS), "115%"),
            ("a changed screenshot, of a new one", changed, new, "40%"),
            *(
                (f"launch, of {peer}'s", launch, self.figure("launch", peer), "-")
                for peer in self._rivals[OURS]
            ),
        ]
        rows = [[label, f"{a / b:.0%}", most] for label, a, b, most in shares if a and b]
        return _table(["Time taken by", "share", "at most"], rows)

    def chart(self) -> str:
        """An SVG of the ratios, with a line where mmcore would be level."""
        bars = {
            row: [ratio for ours in (OURS, OURS_INT8) if (ratio := self.ratio(row, ours))]
            for row in self._rows
        }
        longest = max((ratio for own in bars.values() for ratio in own), default=1)
        left, top, unit, colours = 100, 36, 480 / max(longest, 1), ("#2563eb", "#d97706")
        keys = "16 bits, over the best 16-bit peer", "int8, over the best peer"
        shapes = [
            f'<text x="{left + 260 * index}" y="20" fill="{colours[index]}">■ {key}</text>'
            for index, key in enumerate(keys)
        ]
        y = top
        for row, ratios in bars.items():
            shapes.append(
                f'<text x="{left - 8}" y="{y + 12}" text-anchor="end">{escape(row)}</text>'
            )
            for ratio, colour in zip(ratios, colours, strict=False):
                width = round(ratio * unit)
                shapes.append(f'<path d="M{left} {y}h{width}v14H{left}z" fill="{colour}"/>')
                end = left + max(width, round(unit)) + 5
                shapes.append(f'<text x="{end}" y="{y + 12}">{ratio:.2f}x</text>')
                y += 16
            y += 10
        level = left + round(unit)
        shapes.append(f'<path d="M{level} {top - 4}V{y}" stroke="#111" stroke-dasharray="3"/>')
        shapes.append(f'<text x="{level}" y="{y + 14}" text-anchor="middle">level</text>')
        size = f'width="640" height="{y + 24}"'
        font = 'font-family="sans-serif" font-size="13"'
        head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>'
        return "\n".join([head, f'<rect {size} fill="#fff"/>', *shapes, "</svg>\n"])


def _number(value: float | None) -> str:
    return "-" if value is None else f"{float(f'{value:.3g}'):g}"


def _against(ratio: float | None, target: float | None) -> str:
    if ratio is None or target is None:
        return "-" if ratio is None else f"{ratio:.2f}x"
    return f"{ratio:.2f}x ({'meets' if ratio >= target else 'misses'} {target:g}x)"


def _table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (titles, ["---"] * len(titles), *rows))
