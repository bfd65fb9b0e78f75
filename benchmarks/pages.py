"""Draws a page of a report, with the same layout and new words and numbers each time."""

from __future__ import annotations

import random
import textwrap

from PIL import Image, ImageDraw, ImageFont

PAGE_SIZE = (1240, 1754)  # A4 at 150 dots an inch
_MARGIN, _ROW_HEIGHT, _ROWS = 120, 52, 12
_COLUMNS = {"Item": 260, "Warehouse": 230, "Quantity": 160, "Unit price": 170, "Total": 180}
_ITEMS = (
    *("Steel bolts", "Copper wire", "Oak panels", "Glass jars", "Rubber seals", "Paper bags"),
    *("Door hinges", "Floor tiles", "Water pumps", "Light bulbs", "Cotton rope", "Brass valves"),
    *("Paint rollers", "Safety gloves", "Garden hoses", "Roof nails", "Air filters", "Drill bits"),
)
_CITIES = ("Lisbon", "Oslo", "Dublin", "Vienna", "Prague", "Madrid", "Turin", "Hamburg", "Lyon")
_SENTENCES = (
    "Orders from {city} rose by {number} percent after the new catalogue went out.",
    "A late shipment kept the depot in {city} closed for {number} hours.",
    "We hired {number} drivers, most of whom will be based near {city}.",
    "The auditors visited {city} and found {number} pallets with the wrong label.",
    "Fuel now costs {number} percent more on the road to {city} than a year ago.",
    "Customers in {city} returned {number} parcels, mainly because of damage.",
    "Our lease in {city} ends in {number} months and should be renewed early.",
    "A trial of night deliveries around {city} saved {number} working days.",
)


def new_page() -> tuple[Image.Image, list[str]]:
    """Two paragraphs around a table. Also returns the table's cells."""
    page = Image.new("RGB", PAGE_SIZE, "white")
    draw, font = ImageDraw.Draw(page), ImageFont.load_default(24)
    sentences = [
        sentence.format(city=random.choice(_CITIES), number=random.randrange(11, 60))
        for sentence in random.sample(_SENTENCES, 6)
    ]
    rows = [list(_COLUMNS), *map(_row, random.sample(_ITEMS, _ROWS))]
    title = f"Stock report {random.randrange(1000, 10000)}"
    draw.text((_MARGIN, 140), title, "black", ImageFont.load_default(44))
    table_top = 440
    for top, own in ((240, sentences[:3]), (table_top + _ROW_HEIGHT * (_ROWS + 2), sentences[3:])):
        paragraph = textwrap.fill(" ".join(own), 84)
        draw.multiline_text((_MARGIN, top), paragraph, "black", font, spacing=12)
    for index, row in enumerate(rows):
        left, top = _MARGIN, table_top + _ROW_HEIGHT * index
        for cell, width in zip(row, _COLUMNS.values(), strict=True):
            box = (left, top, left + width, top + _ROW_HEIGHT)
            draw.rectangle(box, "white" if index else "gainsboro", "black")
            draw.text((left + 14, top + 12), cell, "black", font)
            left += width
    return page, [cell for row in rows for cell in row]


def _row(item: str) -> list[str]:
    quantity, price = random.randrange(10, 100), random.randrange(1000, 10000) / 100
    return [item, random.choice(_CITIES), str(quantity), f"{price:.2f}", f"{quantity * price:.2f}"]
