"""Draws a page of a report, with the same layout and new rows each time."""

from __future__ import annotations

import random

from PIL import Image, ImageDraw, ImageFont

PAGE_SIZE = (1240, 1754)  # A4 at 150 dots an inch
_MARGIN, _TABLE_TOP, _ROW_HEIGHT = 120, 240, 70
_COLUMNS = {"Item": 260, "Warehouse": 230, "Quantity": 160, "Unit price": 170, "Total": 180}
_ITEMS = (
    *("Steel bolts", "Copper wire", "Oak panels", "Glass jars", "Rubber seals", "Paper bags"),
    *("Door hinges", "Floor tiles", "Water pumps", "Light bulbs", "Cotton rope", "Brass valves"),
    *("Paint rollers", "Safety gloves", "Garden hoses", "Roof nails", "Air filters", "Drill bits"),
)
_CITIES = ("Lisbon", "Oslo", "Dublin", "Vienna", "Prague", "Madrid", "Turin", "Hamburg", "Lyon")


def new_page() -> tuple[Image.Image, list[str]]:
    """A title and a table, and the table's cells.

    There is no prose, because beside it granite-docling often leaves the table empty.
    """
    page = Image.new("RGB", PAGE_SIZE, "white")
    draw, font = ImageDraw.Draw(page), ImageFont.load_default(24)
    title = f"Stock report {random.randrange(1000, 10000)}"
    draw.text((_MARGIN, 140), title, "black", ImageFont.load_default(44))
    rows = [list(_COLUMNS), *map(_row, random.sample(_ITEMS, len(_ITEMS)))]
    for index, row in enumerate(rows):
        left, top = _MARGIN, _TABLE_TOP + _ROW_HEIGHT * index
        for cell, width in zip(row, _COLUMNS.values(), strict=True):
            box = (left, top, left + width, top + _ROW_HEIGHT)
            draw.rectangle(box, "white" if index else "gainsboro", "black")
            draw.text((left + 14, top + 12), cell, "black", font)
            left += width
    return page, [cell for row in rows for cell in row]


def _row(item: str) -> list[str]:
    quantity, price = random.randrange(10, 100), random.randrange(1000, 10000) / 100
    return [item, random.choice(_CITIES), str(quantity), f"{price:.2f}", f"{quantity * price:.2f}"]
