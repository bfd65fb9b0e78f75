"""A family that borrows SmolVLM's hooks, and goes wrong on marked requests.

A marked image is plain, and has its case's number in its width and in its colour. A marked token
has it in its id. $FAULT_AT_START, such as "build_model raise", breaks a start-up hook instead.
"""

import os
import sys
import time
from dataclasses import replace
from itertools import product

import numpy as np

from mmcore.plugin import Graphs, hookimpl
from mmcore_smolvlm import hooks as borrowed

SITES = ["plan", "cut", "encoder", "merge", "forward", "decode"]
KINDS = ["raise", "shape", "nan", "nan_everywhere", "memory", "sys_exit", "exit", "hang", "crawl"]
CASES = list(product(SITES, KINDS))
FIRST_WIDTH, RED_AND_GREEN = 300, (251, 7)
FIRST_TOKEN = 374  # the tokenizer's last fillers, which unmarked requests are kept from choosing
CRAWL_SECONDS = 5
_STAMP = 1000.0  # in an encoded piece, plus the case's number


def kind_at(site, number):
    return CASES[number][1] if 0 <= number < len(CASES) and CASES[number][0] == site else None


def act(kind):
    """The kinds that return a wrong value are left to each site."""
    if kind == "raise":
        raise ValueError("an injected fault")
    if kind == "memory":
        np.empty(1 << 60, np.uint8)
    if kind == "sys_exit":
        sys.exit(3)
    if kind == "exit":
        os._exit(3)
    if kind == "hang":
        time.sleep(3600)


def spoiled(rows, kind, own=slice(None)):
    act(kind)
    if kind in ("nan", "nan_everywhere"):
        rows = rows.clone()
        rows[own if kind == "nan" else slice(None)] = float("nan")
    return rows[:-1] if kind == "shape" else rows


def starting(hook):
    name, _, kind = os.environ.get("FAULT_AT_START", "").partition(" ")
    act(kind if name == hook else None)
    return name == hook


@hookimpl
def mmcore_claim(checkpoint):
    if checkpoint.config.get("model_type") != "faulty":
        return None
    if starting("claim"):
        return "nonsense"
    disguised = replace(checkpoint)
    disguised.config["model_type"] = "idefics3"
    return replace(borrowed.mmcore_claim(disguised), family="faulty")


@hookimpl
def mmcore_load_tokenizer():
    return "nonsense" if starting("load_tokenizer") else None


@hookimpl
def mmcore_dummy_images(config, options):
    nonsense = starting("dummy_images")
    return ["nonsense"] if nonsense else borrowed.mmcore_dummy_images(config, options)


@hookimpl
def mmcore_graphs():
    return "nonsense" if starting("graphs") else Graphs(decode=True)


@hookimpl
def mmcore_plan_image(config, tokenizer, width, height, options):
    act(kind := kind_at("plan", width - FIRST_WIDTH))
    plan = borrowed.mmcore_plan_image(config, tokenizer, width, height, options)
    if kind == "nan":
        return replace(plan, pieces=[replace(p, rows=float("nan")) for p in plan.pieces])
    return replace(plan, feature_positions=plan.feature_positions[1:]) if kind == "shape" else plan


@hookimpl
def mmcore_cut_image(config, image, plan):
    act(kind := kind_at("cut", image.width - FIRST_WIDTH))
    pieces = borrowed.mmcore_cut_image(config, image, plan)
    if kind == "nan":
        return [np.full(piece.shape, np.nan, np.float32) for piece in pieces]
    return [piece[:-1] for piece in pieces] if kind == "shape" else pieces


@hookimpl
def mmcore_merge(model, pieces):
    import torch

    number = round(float(pieces[0][0, 0]) - _STAMP)
    model.decoder.next_fault = kind_at("forward", number) or model.decoder.next_fault
    return spoiled(torch.cat(pieces), kind_at("merge", number))


@hookimpl
def mmcore_build_model(config, weights):
    if starting("build_model"):
        return "nonsense"
    model = borrowed.mmcore_build_model(config, weights)
    _break_decoder(model.decoder)
    return replace(model, encoder=_broken_encoder(model.encoder))


def _case_of(tile):
    colours = tile.reshape(-1, 3) if tile.shape[-1] == 3 else tile.reshape(3, -1).T
    *red_and_green, blue = colours[0].tolist()
    return blue if tuple(red_and_green) == RED_AND_GREEN else -1


def _broken_encoder(encode):
    def encoder(tiles):
        numbers = [_case_of(tile) for tile in tiles]
        outputs = [rows.clone() for rows in (yield from encode(tiles))]
        for index, number in enumerate(numbers):
            if number >= 0:
                outputs[index][0, 0] = _STAMP + number
            kind = kind_at("encoder", number)
            for _ in range(10 * CRAWL_SECONDS if kind == "crawl" else 0):
                time.sleep(0.1)
                yield
            for victim in range(len(tiles)) if kind == "nan_everywhere" else [index]:
                outputs[victim] = spoiled(outputs[victim], kind)
        return outputs

    return encoder


def _break_decoder(decoder):
    """While the file $FAULT_BRAKE exists, steps are slow, which keeps streams open."""
    embed, forward, brake = decoder.embed, decoder.forward, os.environ.get("FAULT_BRAKE")
    decoder.next_fault, decoder.marked_rows = None, slice(-1, None)

    def watching_embed(token_ids):
        decoder.next_fault, decoder.marked_rows = None, slice(-1, None)
        for row, token in enumerate(token_ids.tolist() if brake else ()):  # graphs forbid the read
            if 0 <= token - FIRST_TOKEN < len(KINDS):
                decoder.next_fault, decoder.marked_rows = KINDS[token - FIRST_TOKEN], row
        return embed(token_ids)

    def broken_forward(hidden, batch):
        kind = decoder.next_fault
        if brake and os.path.exists(brake):
            time.sleep(0.05)
        if kind == "crawl":
            began = time.monotonic()
            while time.monotonic() - began < CRAWL_SECONDS:
                forward(hidden.clone(), batch)
                time.sleep(0.1)
        if kind in ("nan", "nan_everywhere"):  # before the layers, so that it reaches the KV cache
            return forward(spoiled(hidden, kind, decoder.marked_rows), batch)
        return spoiled(forward(hidden, batch), kind)

    decoder.embed, decoder.forward = watching_embed, broken_forward
