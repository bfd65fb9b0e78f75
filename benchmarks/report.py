"""Turns saved races into ratios, tables and a chart.

Each row comes from the last file that has it, so a second race can replace some rows of the first.
"""

from __future__ import annotations

import argparse
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from html import escape
from pathlib import Path
from statistics import median

from race import Result

OURS, OURS_INT8, OURS_UNDRAFTED = "mmcore", "mmcore int8", "mmcore, drafting off"
OURS_FIRST = "mmcore, first start"  # with nothing in its cache folder
FEWEST_ROUNDS = 5
_LAUNCH_TARGET = 2  # over a baseline
_KEYS = "Over the best 16-bit peer", "int8, over the best peer"


@dataclass(frozen=True)
class Row:
    unit: str
    field: str
    more_is_better: bool = False
    target: float | None = None
    int8_target: float | None = None


ROWS = {
    "answers": Row("tokens/s", "decode_tok_s", True, 2),
    "text_1": Row("tokens/s", "output_tok_s", True, 1.5, 1.5),
    "text_16": Row("tokens/s", "output_tok_s", True, 2.1),
    "photo": Row("first token, s", "ttft_s", False, 1.1, 1.9),
    "captions": Row("images/min", "images_per_min", True, 1.2),
    "follow_up": Row("first token, s", "ttft_s", False, 1.4),
    "same_image": Row("first token, s", "ttft_s", False, 1.25),
    "stall": Row("longest gap, s", "max_gap_s", False, 8),
    "document": Row("whole page, s", "seconds", False, 1.5),
    "video": Row("first token, s", "ttft_s", False, 1.2),
    "video_again": Row("first token, s", "ttft_s", False, 1.5),
    "launch": Row("first answer, s", "seconds"),
    "memory": Row("peak, GiB", "gibibytes"),
}


@dataclass(frozen=True)
class Lead:
    """Each round's own ratio, so that drift between rounds cancels. Above 1, mmcore is ahead."""

    ratios: Sequence[float]

    @property
    def median(self) -> float:
        return median(self.ratios)

    @property
    def is_tie(self) -> bool:
        return min(self.ratios) <= 1 <= max(self.ratios)

    def __str__(self) -> str:
        if len(self.ratios) == 1:
            return f"{self.median:.2f}x (once)"
        rounds = f", {len(self.ratios)} rounds" if len(self.ratios) < FEWEST_ROUNDS else ""
        text = f"{self.median:.2f}x ({min(self.ratios):.2f} to {max(self.ratios):.2f}{rounds})"
        return f"{text}, a tie" if self.is_tie else text


@dataclass
class Report:
    peers: list[str] = field(default_factory=list)
    quantised: list[str] = field(default_factory=list)
    baselines: list[str] = field(default_factory=list)
    rows: dict[str, dict[str, list[Result]]] = field(default_factory=dict)  # then by server

    @classmethod
    def load(cls, paths: Iterable[Path]) -> Report:
        report = cls()
        for path in paths:
            saved = json.loads(path.read_text())
            report.rows.pop("start", None)  # failures to start belong to the race that had them
            report.rows.update(saved.pop("rows"))
            for kind, names in saved.items():
                setattr(report, kind, list(dict.fromkeys([*getattr(report, kind), *names])))
        return report

    def save(self, path: Path) -> None:
        partial = path.with_name(f"{path.name}.partial")
        partial.write_text(json.dumps(asdict(self), indent=1) + "\n")
        partial.replace(path)

    def failures(self) -> list[str]:
        return [
            f"{row}, {name}, round {run['round'] + 1}: {run['error']}"
            for row, servers in self.rows.items()
            for name, runs in servers.items()
            for run in runs
            if "error" in run
        ]

    def by_round(self, row: str, server: str, key: str | None = None) -> dict[int, float]:
        key = key or ROWS[row].field
        runs = self.rows.get(row, {}).get(server, [])
        # A stream that ended before the photo was answered says nothing about gaps.
        return {r["round"]: r[key] for r in runs if r.get(key) and r.get("overlapped", True)}

    def figure(self, row: str, server: str, key: str | None = None) -> float | None:
        values = self.by_round(row, server, key).values()
        return median(values) if values else None

    def lead(self, row: str, ours: str, rivals: Sequence[str]) -> Lead | None:
        """Over each round's best rival. A round that the strongest of them missed is left out."""
        best, power = (max, 1) if ROWS[row].more_is_better else (min, -1)
        theirs = [figures for rival in rivals if (figures := self.by_round(row, rival))]
        if not theirs:
            return None
        strongest = best(theirs, key=lambda figures: median(figures.values()))
        ratios = [
            (own / best(figures[number] for figures in theirs if number in figures)) ** power
            for number, own in self.by_round(row, ours).items()
            if number in strongest
        ]
        return Lead(ratios) if ratios else None

    def tables(self) -> str:
        failures = "\n".join(f"Failed: {failure}" for failure in self.failures())
        parts = self._ratios(), self._figures(), self._shares(), failures
        return "\n\n".join(filter(None, parts))

    def _leads(self) -> dict[str, tuple[Lead | None, Lead | None]]:
        """In 16 bits and with int8."""
        everyone = [*self.peers, *self.quantised]
        return {
            row: (
                self.lead(row, OURS, self.peers),
                self.lead(row, OURS_INT8, everyone) if ROWS[row].int8_target else None,
            )
            for row in ROWS
            if row in self.rows
        }

    def _ratios(self) -> str:
        lines = [
            [
                row,
                *_against(lead, ROWS[row].target),
                *_against(int8_lead, ROWS[row].int8_target),
                str(self.lead(row, OURS, [OURS_UNDRAFTED]) or ""),
            ]
            for row, (lead, int8_lead) in self._leads().items()
        ]
        for name in self.baselines:
            for ours, label in ((OURS, "launch"), (OURS_FIRST, "first launch")):
                if lead := self.lead("launch", ours, [name]):
                    cells = _against(lead, _LAUNCH_TARGET)
                    lines.append([f"{label}, over {name}", *cells, "", "", ""])
        return _table(["", _KEYS[0], "Target", _KEYS[1], "Target", "Over drafting off"], lines)

    def _figures(self) -> str:
        rows = [row for row in ROWS if row in self.rows]
        listed = [OURS, OURS_INT8, OURS_UNDRAFTED, *self.peers, *self.quantised]
        listed += [OURS_FIRST, *self.baselines]
        names = [name for name in listed if any(name in self.rows[row] for row in rows)]
        lines = [
            [f"{row}: {ROWS[row].unit}", *(_number(self.figure(row, name)) for name in names)]
            for row in rows
        ]
        return _table(["Median", *names], lines)

    def _shares(self) -> str:
        stalled, alone = self.figure("stall", OURS, "photo_ttft_s"), self.figure("photo", OURS)
        changed, new = (self.figure("screenshots", OURS, f) for f in ("ttft_s", "new_ttft_s"))
        shares = [
            ("A photo beside a running stream takes {:.0%} of its time alone.", stalled, alone),
            ("A screen with one small change takes {:.0%} of a new screen's time.", changed, new),
        ]
        return " ".join(sentence.format(a / b) for sentence, a, b in shares if a and b)

    def chart(self) -> str:
        """An SVG of the leads and their ranges. Its scale is logarithmic, and bars start at 1."""
        bars = {row: leads for row, leads in self._leads().items() if any(leads)}
        ratios = [r for leads in bars.values() for lead in leads if lead for r in lead.ratios]
        low, high = math.log(min([1, *ratios])), math.log(max([2, *ratios]))
        left, top, colours = 100, 36, ("#60a5fa", "#f59e0b")

        def x(ratio: float) -> int:
            return left + round(440 * (math.log(ratio) - low) / (high - low))

        shapes = []
        for index, key in enumerate(_KEYS):
            mark = f'<tspan fill="{colours[index]}">■</tspan>'
            shapes.append(f'<text x="{left + 230 * index}" y="20">{mark} {key}</text>')
        y, level = top, x(1)
        for row, leads in bars.items():
            label = f'<text x="{left - 8}" y="{y + 12}" text-anchor="end">{escape(row)}</text>'
            shapes.append(label)
            for lead, colour in zip(leads, colours, strict=True):
                if not lead:
                    continue
                least, most = x(min(lead.ratios)), x(max(lead.ratios))
                text = f"{lead.median:.2f}x{', a tie' if lead.is_tie else ''}"
                shapes += [
                    f'<path d="M{level} {y}H{x(lead.median)}v14H{level}z" fill="{colour}"/>',
                    f'<path d="M{least} {y + 7}H{most}" stroke="#111"/>',
                    f'<text x="{max(most, level) + 5}" y="{y + 12}">{text}</text>',
                ]
                y += 16
            y += 10
        shapes.append(f'<path d="M{level} {top - 4}V{y}" stroke="#111" stroke-dasharray="3"/>')
        shapes.append(f'<text x="{level}" y="{y + 14}" text-anchor="middle">level</text>')
        note = "logarithmic scale; lines span the rounds"
        shapes.append(f'<text x="630" y="{y + 14}" text-anchor="end" fill="#555">{note}</text>')
        size = f'width="640" height="{y + 24}"'
        font = 'font-family="sans-serif" font-size="13"'
        head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>'
        return "\n".join([head, f'<rect {size} fill="#fff"/>', *shapes, "</svg>\n"])


def _number(value: float | None) -> str:
    return "" if value is None else f"{float(f'{value:.3g}'):g}"


def _against(lead: Lead | None, target: float | None) -> tuple[str, str]:
    if not (lead and target):
        return str(lead or ""), ""
    return str(lead), f"{target:g}x, {'met' if lead.median >= target else 'missed'}"


def _table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (titles, ["---"] * len(titles), *rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="written by compare.py --json")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw the ratios, as SVG")
    options = parser.parse_args()
    report = Report.load(options.files)
    print(report.tables())
    if options.chart:
        options.chart.write_text(report.chart(), encoding="utf-8")


if __name__ == "__main__":
    main()
