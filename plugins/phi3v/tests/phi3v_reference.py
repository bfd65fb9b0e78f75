"""The published recipe for an image, on transformers' parts."""

import math

import numpy as np
import torch
import transformers
from PIL import Image, ImageOps
from torch.nn import functional


def reference_views(image, num_crops):
    """The padded image and its overview, from 0 to 255, by the published recipe."""
    portrait = image.width < image.height
    image = image.transpose(Image.Transpose.TRANSPOSE) if portrait else image
    aspect, columns = image.width / image.height, num_crops
    while columns * math.ceil(columns / aspect) > num_crops:
        columns -= 1
    image = image.resize((336 * columns, int(336 * columns / aspect)), Image.Resampling.BILINEAR)
    spare = -image.height % 336
    image = ImageOps.expand(image, (0, spare // 2, 0, spare - spare // 2), "white")
    image = image.transpose(Image.Transpose.TRANSPOSE) if portrait else image
    whole = torch.tensor(np.asarray(image)).permute(2, 0, 1).float()
    return whole, functional.interpolate(whole[None], (336, 336), mode="bicubic")[0]


def reference_rows(parts, view):
    """Unprojected rows, a token at a time."""
    mean = torch.tensor(transformers.image_utils.OPENAI_CLIP_MEAN)[:, None, None]
    std = torch.tensor(transformers.image_utils.OPENAI_CLIP_STD)[:, None, None]
    rows = []
    for strip in ((view / 255 - mean) / std).split(336, dim=1):
        states = parts.img_processor(torch.stack(strip.split(336, 2)), output_hidden_states=True)
        patches = states.hidden_states[-3][:, 1:].unflatten(1, (24, 24))
        for y in range(0, 24, 2):
            for crop in patches:
                rows += [crop[y : y + 2, x : x + 2].flatten() for x in range(0, 24, 2)]
            rows.append(parts.sub_GN.flatten())
    return rows
