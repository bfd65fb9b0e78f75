"""The images that memory is profiled with, planned and cut as a request's would be."""

from __future__ import annotations

from PIL import Image

from mmcore.errors import InvalidRequest
from mmcore.family import SMALL_IMAGE, Family
from mmcore.step import Piece, PlacedImage

_FAR_CHEAPER = 8  # times


def dummy_images(family: Family) -> list[PlacedImage]:
    family.check_image_token_limit()
    return [placed_image(family, image, b"%d" % n) for n, image in enumerate(family.dummy_images())]


def cheap_piece(family: Family, costliest: Piece) -> Piece | None:
    """One that costs far less, if the family's pieces differ that much."""
    try:
        plan = family.plan_image(*SMALL_IMAGE, family.dummy_options)
        if plan.pieces[0].cost * _FAR_CHEAPER > costliest.cost:
            return None
        return placed_image(family, Image.new("RGB", SMALL_IMAGE), b"cheap").pieces[0]
    except InvalidRequest:
        return None


def placed_image(family: Family, image: Image.Image, name: bytes, start: int = 0) -> PlacedImage:
    plan = family.plan_image(*image.size, family.dummy_options)
    image = image if image.mode == "RGB" else image.convert("RGB")
    cut = zip(family.cut_image(image, plan), plan.pieces, strict=True)
    pieces = [
        Piece(b"%s.%d" % (name, index), pixels, planned.cost, planned.rows)
        for index, (pixels, planned) in enumerate(cut)
    ]
    return PlacedImage(b"", start, plan, pieces)
