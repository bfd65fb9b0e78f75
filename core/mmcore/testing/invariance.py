"""In float32, an answer is the same alone, batched, chunked, cached and sharded."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import permutations

import torch

from mmcore.api.stepping import RemoteSteps
from mmcore.errors import StartupError
from mmcore.testing.engines import Engine, Reply, fresh_engine, same_channel
from mmcore.testing.harness import SLOW, Harness
from mmcore.testing.probes import Probe, sample_probes
from mmcore.testing.reach import REPEATEDLY, TOKENS, reach
from mmcore.testing.verdicts import DECODER, ENCODER, MODEL, Failure, Skipped, failure_of
from mmcore.worker.graphs import DecodeGraphs

_MOST_CHUNKS = 150  # for one prompt, each a pass through the whole model
_ODD_CHUNKS = (7, 61)
_IMAGE_PATH = f"mmcore_merge or {MODEL}"


@cache
def expected(harness: Harness) -> Mapping[Probe, Reply]:
    """Each request that fits the context, answered eagerly on an engine that has seen nothing."""
    replies, room = {}, harness.worker.info.capacity.context - TOKENS
    for probe in sample_probes(harness):
        engine = fresh_engine(harness)
        if len((prompt := engine.prompt(probe)).token_ids) <= room:
            [replies[probe]] = engine.run([prompt], str(probe))
    if not replies:
        raise Skipped("no request fits the context; raise --max-model-len")
    return replies


def compare(
    harness: Harness, engine: Engine, probes: Sequence[Probe], how: str, hook: str = ""
) -> list[Reply]:
    """Ask for `probes` at once, and raise unless each gets the answer that it gets alone."""
    case = f"{' beside '.join(map(str, probes))}, {how}"
    replies = engine.ask(probes, case)
    for probe, reply in zip(probes, replies, strict=True):
        if gap := reply.difference(expected(harness)[probe]):
            blamed = hook or _blame(harness, probe, reply)
            raise Failure(blamed, f"{gap}, compared with a first, eager run alone", case)
    return replies


def _blame(harness: Harness, probe: Probe, reply: Reply) -> str:
    """An image is no reason to blame what made its rows, if they are the same as before."""
    if not (probe.pictures or probe.clips):
        return DECODER
    known = [rows for other in expected(harness).values() for rows in other.merged]
    if all(any(same_channel(rows, other) for other in known) for rows in reply.merged):
        return DECODER
    return f"{ENCODER} or mmcore_merge"


def compare_batch(
    harness: Harness,
    probes: Sequence[Probe],
    how: str,
    hook: str = "",
    decode: DecodeGraphs | None = None,
) -> None:
    """Reports a pair that fails, if there is one, instead of the whole batch."""

    def run(batch: Sequence[Probe]) -> None:
        engine = fresh_engine(harness, decode=decode, encode_again=not decode)
        compare(harness, engine, batch, how, hook)

    if failure := failure_of(lambda: run(probes)):
        for pair in permutations(probes[:4], 2):
            run(pair)
        for probe in probes:  # or else what is left when every bystander has gone
            rest = [other for other in probes if other != probe]
            if len(rest) > 1 and (smaller := failure_of(lambda: run(rest))):  # noqa: B023
                probes, failure = rest, smaller
        raise failure


def alone(harness: Harness) -> str:
    replies = expected(harness)
    for probe in list(replies)[:3]:
        compare(harness, fresh_engine(harness), [probe], "asked a second time")
    seen: dict[str, Reply] = {}  # probes that read alike differ in their images' colours
    for probe, reply in replies.items():
        twin = seen.setdefault(str(probe), reply)
        if twin is not reply and twin.logprobs == reply.logprobs:
            what = "the answer does not depend on the image"
            raise Failure(_IMAGE_PATH, what, f"{probe}, in two colourings")
    left_out = len(sample_probes(harness)) - len(replies)
    aside = f"; {left_out} more do not fit the context, and are left out of every check"
    kind = "chats" if fresh_engine(harness).has_chat_template else "raw prompts (no chat works)"
    chats, far = sum(not probe.ids for probe in replies), reach(harness, REPEATEDLY)
    return f"{chats} {kind} are answered, repeatably{aside if left_out else ''}{far}"


def batched(harness: Harness) -> str:
    probes = list(expected(harness))
    compare_batch(harness, probes, "in one batch")
    return f"{len(probes)} requests get the same answers in one batch"


def chunked(harness: Harness) -> str:
    sizes: set[int] = set()

    def run(probe: Probe, chunk: int) -> None:
        how = f"in chunks of {chunk} token(s)"
        compare(harness, fresh_engine(harness, chunk=chunk), [probe], how)

    for index, probe in enumerate(expected(harness)):
        length = len(fresh_engine(harness).prompt(probe).token_ids)
        least = -(-length // _MOST_CHUNKS)
        odd = least + _ODD_CHUNKS[index % 2] - 1
        # Only the shortest prompts of each kind can afford the smallest chunks.
        for chunk in (least, odd) if index < 3 else (odd + length // 30,):
            sizes.add(chunk)
            if failure := failure_of(lambda: run(probe, chunk)):  # noqa: B023
                for smaller in range(1, min(chunk, 9)) if not probe.ids else ():
                    run(probe, smaller)
                raise failure
    return f"the answers are the same in chunks of {', '.join(map(str, sorted(sizes)))} tokens"


def cached(harness: Harness) -> str:
    probes, reused = list(expected(harness)), 0
    for prefix_caching, cache_name in ((False, "piece cache"), (True, "prefix cache")):
        asked = [probe for probe in probes if prefix_caching or probe.pictures or probe.clips]
        engine = fresh_engine(harness, prefix_caching=prefix_caching)
        for index, probe in enumerate(asked):
            after = f"after {index} other request(s), with the {cache_name}"
            for how in (after, f"asked twice, with the {cache_name}"):
                [reply] = compare(harness, engine, [probe], how)
                reused += reply.cached_tokens
    pieces = "cached pieces and " if any(probe.pictures for probe in probes) else ""
    return f"the answers are the same from {pieces}{reused} cached tokens"


def sharded(harness: Harness) -> str:
    ranks, replies = _ranks(harness), expected(harness)
    context = harness.worker.info.capacity.context
    args = replace(harness.args, tensor_parallel_size=ranks)
    too_few = harness.built.kernels.device.type == "cuda" and torch.cuda.device_count() < ranks
    if too_few and args.distributed_executor_backend != "ray":
        args = replace(args, device="cpu")
    harness.release()
    how = f"at --tensor-parallel-size {ranks}"
    with harness.track(MODEL, f"start-up {how}", SLOW):
        engine = Engine(harness, RemoteSteps(args))
    room = min(context, engine.frontend.worker_info.capacity.context) - TOKENS
    for probe in replies:
        if len(engine.prompt(probe).token_ids) <= room:
            hook = MODEL if probe.pictures or probe.clips else DECODER
            compare(harness, engine, [probe], how, hook)
    where = ", on the CPU for lack of GPUs" if args.device != harness.args.device else ""
    return f"the answers are the same on {ranks} ranks{where}"


def _ranks(harness: Harness) -> int:
    decoder, asked = harness.family.claim.decoder, harness.asked.tensor_parallel_size
    for ranks in [asked] if asked > 1 else range(2, decoder.heads + 1):
        try:
            decoder.check_shardable(ranks)
        except StartupError as error:
            if asked > 1:
                raise Skipped(str(error)) from None
        else:
            return ranks
    raise Skipped(f"{decoder.heads} head(s) cannot be spread over more than one rank")
