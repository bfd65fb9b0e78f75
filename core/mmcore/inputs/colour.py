"""Any colour mode, bit depth, profile and transparency, to the sRGB that a viewer would show."""

from __future__ import annotations

import io

import numpy as np
from PIL import Image, ImageCms

Colour = tuple[int, int, int]
WHITE: Colour = (255, 255, 255)

_TIFF_BITS, _TIFF_PHOTOMETRIC, _WHITE_IS_ZERO = 258, 262, 0
_PROFILE_MODES = {"RGB": "RGB", "GRAY": "L", "CMYK": "CMYK"}


def to_srgb(image: Image.Image, background: Colour = WHITE) -> Image.Image:
    """Flattens onto `background`. Never changes `image`, though it may return it."""
    profile = image.info.get("icc_profile")
    if image.mode in ("I", "F") or image.mode.startswith("I;"):
        image = _to_eight_bits(image)
    if image.mode == "LAB":
        lab, srgb = ImageCms.createProfile("LAB"), ImageCms.createProfile("sRGB")
        return ImageCms.buildTransform(lab, srgb, "LAB", "RGB").apply(image)
    alpha = None
    if image.has_transparency_data:
        straight = "LA" if image.mode in ("1", "L", "La", "LA") else "RGBA"
        image = image if image.mode == straight else image.convert(straight)
        alpha = image.getchannel("A")
    colour = (profile and _through_profile(image, profile)) or image
    colour = colour if colour.mode == "RGB" else colour.convert("RGB")
    if alpha is not None:
        colour.paste(background, mask=alpha.point(lambda value: 255 - value))
    return colour


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips instead of scaling."""
    values = np.nan_to_num(np.asarray(image).astype(np.float32), copy=False, posinf=0, neginf=0)
    tags = getattr(image, "tag_v2", {})
    if image.mode.startswith("I;16"):
        white = 2 ** min(16, *tags.get(_TIFF_BITS, (16,))) - 1
    else:  # the range is not stated, so take the smallest usual one that holds the values
        top = float(values.max())
        ranges = (1, 255, 65535) if image.mode == "F" else (255, 65535)
        white = next((limit for limit in ranges if top <= limit), top)
    clear = values == image.info["transparency"] if "transparency" in image.info else None
    values *= 255 / white
    grey = np.rint(values, out=values).clip(0, 255, out=values).astype(np.uint8)
    if tags.get(_TIFF_PHOTOMETRIC) == _WHITE_IS_ZERO:
        grey = 255 - grey
    if clear is not None:
        return Image.fromarray(np.dstack([grey, np.where(clear, 0, 255).astype(np.uint8)]))
    return Image.fromarray(grey)


def _through_profile(image: Image.Image, profile: bytes) -> Image.Image | None:
    """None where the profile is sRGB already, or is broken or unsuitable, as viewers ignore it."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        mode = _PROFILE_MODES.get(source.profile.xcolor_space.strip())
        is_grey = image.mode in ("1", "L", "LA")
        if mode != ("CMYK" if image.mode == "CMYK" else "L" if is_grey else "RGB"):
            return None
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
        if mode != "CMYK" and _changes_nothing(transform, mode):
            return None
        return transform.apply(image if image.mode == mode else image.convert(mode))
    except (ImageCms.PyCMSError, OSError, ValueError, TypeError):
        return None


def _changes_nothing(transform: ImageCms.ImageCmsTransform, mode: str) -> bool:
    """sRGB profiles come under many names, and differ from each other by a rounding."""
    levels = np.arange(0, 256, 51, dtype=np.uint8)
    cube = np.stack(np.meshgrid(levels, levels, levels), axis=-1).reshape(1, -1, 3)
    sample = Image.fromarray(cube).convert(mode)
    before, after = (
        np.asarray(x, np.int16) for x in (sample.convert("RGB"), transform.apply(sample))
    )
    return bool(np.abs(before - after).mean() < 0.5)
