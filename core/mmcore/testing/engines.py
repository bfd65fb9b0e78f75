"""Answers requests on engines that share the harness's one model, and compares the answers."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from itertools import count

from torch import Tensor

from mmcore.api.frontend import Frontend
from mmcore.api.request_table import RequestTable
from mmcore.api.stepping import LocalSteps, RemoteSteps
from mmcore.engine.core import EngineCore
from mmcore.engine.draft_counts import DraftCounts
from mmcore.engine.scheduler import Scheduler
from mmcore.inputs.image_work import LocalImageWork
from mmcore.inputs.prompts import Prompt
from mmcore.layers import Encoder, Stages
from mmcore.outputs import RequestOutput
from mmcore.sampling_params import RequestOutputKind, SamplingParams
from mmcore.step import Runner, RunningStep, StepPlan
from mmcore.testing.harness import Harness
from mmcore.testing.probes import Probe, has_chat_template
from mmcore.testing.reach import TOKENS
from mmcore.testing.verdicts import DECODER, MODEL, TOKENIZING, Failure
from mmcore.worker.adapters import AdapterSlots
from mmcore.worker.drafting.drafter import Drafter
from mmcore.worker.drafting.head import HeadDrafter
from mmcore.worker.drafting.proposer import Proposer
from mmcore.worker.drafting.rounds import Rounds
from mmcore.worker.encoder import LocalEncoderRunner
from mmcore.worker.graphs import DecodeGraphs
from mmcore.worker.model_runner import ModelRunner
from mmcore.worker.run_stage import RunStage
from mmcore.worker.sampler import Sampler

_ALTERNATIVES = 10
_PROMPT_ALTERNATIVES = 3
_TOLERANCE = 5e-4


@dataclass(frozen=True)
class Reply:
    token_ids: Sequence[int]
    logprobs: Sequence[Mapping[int, float]]  # for each token, its own and perhaps others'
    cached_tokens: int = 0
    scores: Sequence[Mapping[int, float]] = ()  # like `logprobs`, for the prompt's tokens
    merged: Sequence[Tensor] = ()  # the first channel of every image that was merged in its run

    def difference(self, expected: Reply, tolerance: float = _TOLERANCE) -> str | None:
        """Tokens alone show little: a model with random weights may repeat one whatever it sees."""
        steps = zip(
            self.token_ids, expected.token_ids, self.logprobs, expected.logprobs, strict=True
        )
        for index, (token, wanted, ours, theirs) in enumerate(steps):
            if wanted not in ours:
                return f"output token {index} is {token}, not {wanted}"
            gaps = [abs(ours[one] - theirs[one]) for one in ours.keys() & theirs.keys()]
            if not all(gap <= tolerance for gap in gaps):
                return f"the logprobs of output token {index} differ by {max(gaps):.3g}"
            if token != wanted:  # after a tie, the two go separate ways
                tied = ours[token] - ours[wanted] <= 2 * tolerance
                return None if tied else f"output token {index} is {token}, not {wanted}"
        return None


def same_channel(ours: Tensor, other: Tensor, tolerance: float = _TOLERANCE) -> bool:
    """For two of `Reply.merged`. `tolerance` is a share of the largest value."""
    if ours.shape != other.shape:
        return False
    return bool((ours - other).abs().max() <= tolerance * other.abs().max())


class Engine:
    def __init__(self, harness: Harness, steps: LocalSteps | RemoteSteps) -> None:
        self._track, self._steps, self._ids = harness.track, steps, count()
        self.frontend, self._family = steps.frontend, harness.family
        with self._track(TOKENIZING, "a message of one word"):
            self.has_chat_template = has_chat_template(self.frontend)

    @property
    def draft_counts(self) -> DraftCounts:
        assert isinstance(self._steps, LocalSteps)
        return self._steps.core.scheduler.drafts

    def prompt(self, probe: Probe) -> Prompt:
        with self._track(TOKENIZING, str(probe)):
            return probe.prompt(self.frontend, chat=self.has_chat_template)

    def ask(self, probes: Sequence[Probe], case: str) -> list[Reply]:
        return self.run([self.prompt(probe) for probe in probes], case)

    def run(
        self, prompts: Sequence[Prompt], case: str, tokens: int = TOKENS, score_prompt: bool = False
    ) -> list[Reply]:
        """All at once."""
        merged = self._family.merged = []
        try:
            outputs = self._run(prompts, case, tokens, score_prompt)
        finally:
            self._family.merged = None
        return [_reply(output, merged, case) for output in outputs]

    def _run(
        self, prompts: Sequence[Prompt], case: str, tokens: int, score_prompt: bool
    ) -> list[RequestOutput]:
        params = SamplingParams(
            temperature=0,
            max_tokens=tokens,
            ignore_eos=True,
            logprobs=min(_ALTERNATIVES, self.frontend.worker_info.output_vocab_size),
            prompt_logprobs=_PROMPT_ALTERNATIVES if score_prompt else None,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        ids = [str(next(self._ids)) for _ in prompts]
        outputs: dict[str, RequestOutput] = {}
        with self._track("mmcore_plan_image or mmcore_cut_image", case):
            for request_id, prompt in zip(ids, prompts, strict=True):
                self._steps.add(request_id, *self.frontend.prepare(prompt, params))
        while len(self._steps):
            with self._track(MODEL, case):
                outputs |= {output.request_id: output for output in self._steps.step()}
            # The engine would recover from a failed step, which must not hide it.
            if isinstance(self._steps, _SharedSteps) and self._steps.error:
                raise Failure.from_error(self._steps.error, DECODER, case)
        return [outputs[request_id] for request_id in ids]


def _reply(output: RequestOutput, merged: Sequence[Tensor], case: str) -> Reply:
    if output.error:
        raise Failure(MODEL, output.error, case)
    [answer] = output.outputs
    logprobs = [{token: one.logprob for token, one in row.items()} for row in answer.logprobs or ()]
    # A prompt's own token may be very unlikely, and its logprob then shows rounding too much.
    scores = [
        {
            t: one.logprob
            for t, one in (row or {}).items()
            if (one.rank or 0) <= _PROMPT_ALTERNATIVES
        }
        for row in output.prompt_logprobs or ()
    ]
    return Reply(answer.token_ids, logprobs, output.num_cached_tokens, scores, merged)


class _SharedSteps(LocalSteps):
    """A new scheduler, and so empty caches, in front of a worker that is already loaded."""

    def __init__(self, frontend: Frontend, scheduler: Scheduler, runner: Runner) -> None:
        self.frontend, self._runner = frontend, runner
        self.core = EngineCore(scheduler, self)
        self.requests = RequestTable(frontend.family.tokenizer)
        self.error: BaseException | None = None

    def launch(self, plan: StepPlan) -> RunningStep:
        try:
            step = self._runner.launch(plan)
            step.result()
        except (Exception, SystemExit) as error:
            self.error = error
            raise
        return step


def piece_key(piece: Tensor) -> Hashable:
    return piece.shape, sha256(piece.cpu().numpy().data).digest()


def _remembering(encoder: Encoder, known: dict[Hashable, Tensor]) -> Encoder:
    def encode(pieces: Sequence[Tensor]) -> Stages[Sequence[Tensor]]:
        keys = [piece_key(piece) for piece in pieces]
        if not all(key in known for key in keys):
            encoded = yield from encoder(pieces)
            known.update(zip(keys, (rows.clone() for rows in encoded), strict=True))
        return [known[key] for key in keys]

    return encode


@dataclass(frozen=True)
class Drafting:
    drafter: Drafter | None
    check: DecodeGraphs | None = None  # for the steps that have drafts


def head_drafting(harness: Harness) -> Drafting:
    """Drafts with the model's multi-token head, if it has one."""
    return Drafting(
        HeadDrafter.of(harness.built.model, harness.buffers, harness.worker.info.capacity)
    )


def _rounds(harness: Harness, drafting: Drafting, sampler: Sampler) -> Rounds:
    speculation, drafter, buffers = harness.args._speculation, drafting.drafter, harness.buffers
    decoder = drafter.decoder if isinstance(drafter, HeadDrafter) else harness.built.model.decoder
    return Rounds(
        speculation,
        Proposer(speculation, sampler, drafter, decoder.output_vocab_size),
        drafter,
        RunStage(decoder, buffers, AdapterSlots(decoder), drafting.check),
        sampler,
        None,
        asynchronous=harness.worker.info.asynchronous,
        repeats_rows=buffers.is_sequential,
        rows_like_one=None,
    )


def fresh_engine(
    harness: Harness,
    *,
    chunk: int | None = None,
    prefix_caching: bool = False,
    decode: DecodeGraphs | None = None,
    encode_again: bool = False,
    drafting: Drafting | None = None,
) -> Engine:
    """Encoding is most of the cost, so its results are kept for the checks of other things."""
    info, built, family = harness.worker.info, harness.built, harness.family
    capacity, encoder = info.capacity, built.model.encoder
    if chunk:
        chunk = min(chunk, capacity.step_tokens)
        capacity = replace(capacity, step_tokens=chunk, sequences=min(chunk, capacity.sequences))
    if encoder and not encode_again:
        encoder = _remembering(encoder, built.encoded)
    frontend = Frontend(harness.args, family, info, LocalImageWork(harness.args, family))
    scheduler = Scheduler(capacity, prefix_caching=prefix_caching)
    kernels = built.kernels
    pieces, sampler = (
        LocalEncoderRunner(encoder, kernels.device, kernels.on_progress),
        Sampler(kernels, family),
    )
    drafter = drafting.drafter if drafting else None
    runner = ModelRunner(
        *(family, built.model, kernels, harness.buffers, pieces, sampler, decode),
        rounds=_rounds(harness, drafting, sampler) if drafting and drafter else None,
        head=drafter if isinstance(drafter, HeadDrafter) else None,
    )
    return Engine(harness, _SharedSteps(frontend, scheduler, runner))
