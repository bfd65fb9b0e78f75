"""Builds a prompt's token ids from text, ids or messages, without decoding any image."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from mmcore.args import EngineArgs, image_background
from mmcore.errors import ContextOverflow, InvalidRequest
from mmcore.family import Family
from mmcore.grammar.constraint import Thoughts
from mmcore.inputs import heap
from mmcore.inputs.budget import Budget, Reservations
from mmcore.inputs.colour import Colour
from mmcore.inputs.image_pipeline import ImagePipeline, PlannedImage
from mmcore.inputs.messages import ImageSource, read_conversation
from mmcore.inputs.reshaping import ConversationFitter
from mmcore.inputs.sources import SourceLoader
from mmcore.inputs.thinking import EFFORT, expect_thoughts
from mmcore.log import note_no_effect
from mmcore.sampling_params import token_id_list
from mmcore.tokenizing.base import ChatOptions, Encoded, image_slot
from mmcore.tokenizing.literal import strings_in

# Tokenizing takes about 100 bytes a character, so text that could never fit is refused unread.
_CHARACTERS_PER_TOKEN = 32
_LEAST_TEXT_LIMIT = 1 << 20
_TEXT_LIMITS_PER_REQUEST = 32
_LONG_TEXT = 1 << 16


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    text: str | None
    images: Sequence[PlannedImage] = ()
    cache_salt: str = ""
    thoughts: Thoughts | None = None
    lora_request: Any = None


class PromptBuilder:
    def __init__(
        self, args: EngineArgs, family: Family, images: ImagePipeline, context: int
    ) -> None:
        self._family = family
        self._tokenizer = family.tokenizer
        self._sources = SourceLoader(args, family, images)
        self._images = images
        self._fitter = ConversationFitter(self._tokenizer)
        self._context = context
        self._background = image_background(args.media_io_kwargs)
        self._template_defaults = args.default_chat_template_kwargs or {}
        self._text_limit = max(_LEAST_TEXT_LIMIT, context * _CHARACTERS_PER_TOKEN)
        self._tokenizing = Budget(2 * self._text_limit)

    def from_input(
        self,
        prompt: Any,
        reservations: Reservations | None = None,
        *,
        add_special_tokens: bool = True,
    ) -> Prompt:
        """Text, token ids, or vLLM's dictionary with `prompt` or `prompt_token_ids`."""
        if isinstance(prompt, Prompt):
            return prompt
        ids_field = "prompt_token_ids" if isinstance(prompt, Mapping) else "prompt"
        if not isinstance(prompt, Mapping):
            prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
        if prompt.get("prompt_token_ids") is not None:
            ids = token_id_list(ids_field, prompt["prompt_token_ids"])
            encoded = Encoded(self._tokenizer.mark_images(ids), prompt.get("prompt"))
        elif isinstance(prompt.get("prompt"), str):
            ids = None
            with self._room_to_tokenize(prompt["prompt"], "prompt", reservations or Reservations()):
                encoded = self._tokenizer.encode_prompt(prompt["prompt"], add_special_tokens)
        else:
            raise InvalidRequest(
                'A prompt is a string, or a dict with "prompt" (a string) or "prompt_token_ids".',
                "prompt",
            )
        sources = _attached_images(prompt.get("multi_modal_data"))
        images = self._plan_images(sources, prompt.get("mm_processor_kwargs"))
        salt = str(prompt.get("cache_salt") or "")
        if not _slots_match(encoded, len(images)):
            if ids and images:
                # A processor writes runs with the tokenizer's id, which need not be the plan's.
                own = images[0].plan.token_ids[min(images[0].plan.feature_positions, default=0)]
                ids = [own if _is_image_slot(token) else token for token in encoded.token_ids]
                if found := _find_runs(ids, images):
                    return Prompt(ids, encoded.text, found, salt)
            raise InvalidRequest(
                f"The prompt has {sum(map(_is_image_slot, encoded.token_ids))} image marker(s) "
                f"and {len(images)} image(s). Write {self._family.claim.image_marker} once for "
                f"each image, where it belongs.",
                "prompt",
            )
        return replace(_expand(encoded, images), cache_salt=salt)

    def from_messages(
        self,
        messages: Any,
        options: ChatOptions,
        image_settings: Mapping[str, Any] | None = None,
        reservations: Reservations | None = None,
        background: Colour | None = None,
    ) -> Prompt:
        if options.add_generation_prompt and options.continue_final_message:
            raise InvalidRequest(
                "continue_final_message needs add_generation_prompt to be false.",
                "continue_final_message",
            )
        conversation, reservations = read_conversation(messages), reservations or Reservations()
        variables = {**self._template_defaults, **options.template_kwargs}
        options = replace(options, template_kwargs=variables)
        check_unicode(variables, "chat_template_kwargs")
        self._sources.check_count(len(conversation.images))
        if any(source.file_name for source in conversation.images):
            conversation = self._sources.with_files_opened(conversation, reservations)
        options = replace(options, template=options.template or self._family.chat_template)
        with self._room_to_tokenize([conversation.messages, variables], "messages", reservations):
            encoded = self._fitter.encode(conversation.messages, self._with_known_effort(options))
        form = self._family.thinking_format
        encoded, thoughts = expect_thoughts(encoded, options, form, self._tokenizer)
        if not _slots_match(encoded, len(conversation.images)):
            raise InvalidRequest(
                f"The chat template placed {sum(map(_is_image_slot, encoded.token_ids))} of the "
                f"{len(conversation.images)} image(s). Put images in user messages.",
                "messages",
            )
        sources = self._sources.loaded(conversation.images, reservations)
        images = self._plan_images(sources, image_settings, background)
        return replace(_expand(encoded, images), thoughts=thoughts)

    @property
    def can_think(self) -> bool:
        return self._family.thinking_format is not None

    def without_idle_tools(self, options: ChatOptions) -> ChatOptions:
        """For `tool_choice="auto"`: a model that was never taught tools is not shown any."""
        if not options.tools or self._family.tool_format:
            return options
        probe = replace(options, template=options.template or self._family.chat_template)
        return options if self._fitter.greets(probe) else replace(options, tools=())

    def _with_known_effort(self, options: ChatOptions) -> ChatOptions:
        """Each template has its own levels of effort, and may refuse any other."""
        if EFFORT not in options.template_kwargs or self._fitter.greets(replace(options, tools=())):
            return options
        note_no_effect("A level of reasoning effort", "the chat template does not know it")
        others = {name: value for name, value in options.template_kwargs.items() if name != EFFORT}
        return replace(options, template_kwargs=others)

    def check_total_text(self, prompts: Sequence[Any]) -> None:
        """For a request of several prompts, before any is tokenized."""
        limit = _TEXT_LIMITS_PER_REQUEST * self._text_limit
        if (characters := sum(len(one) for one in prompts if isinstance(one, str))) > limit:
            raise InvalidRequest(
                f"The prompts have {characters:,} characters in all, and one request may have "
                f"{limit:,}. Split it into several.",
                "prompt",
            )

    @contextmanager
    def _room_to_tokenize(self, text: Any, name: str, reservations: Reservations) -> Iterator[None]:
        characters = sum(map(len, strings_in(text)))
        if characters > self._text_limit:
            raise ContextOverflow(
                f"This model's maximum context length is {self._context} tokens, so the prompt is "
                f"too long: it has {characters:,} characters. Shorten it.",
                name,
            )
        check_unicode(text, name)
        try:
            with reservations.using(self._tokenizing, characters):
                yield
        finally:
            if characters > _LONG_TEXT:
                heap.trim()

    def _plan_images(
        self,
        sources: list[ImageSource],
        settings: Mapping[str, Any] | None,
        background: Colour | None = None,
    ) -> list[PlannedImage]:
        self._sources.check_count(len(sources))
        if not sources:
            if settings:
                note_no_effect("An image setting", "its prompt holds no image")
            return []
        options = [self._family.image_options(low, settings) for low in (False, True)]
        return [
            self._images.plan(
                source.content, number, options[source.low_detail], background or self._background
            )
            for number, source in enumerate(sources, 1)
        ]


def check_unicode(value: Any, name: str) -> None:
    try:
        for text in strings_in(value):
            text.encode()
    except UnicodeEncodeError:
        raise InvalidRequest(
            f"{name} is not valid Unicode: it has half of a surrogate pair, as when a string is "
            f"cut inside an emoji.",
            name,
        ) from None


def _attached_images(data: Any) -> list[ImageSource]:
    if data is None:
        return []
    if not isinstance(data, Mapping) or data.keys() - {"image"}:
        raise InvalidRequest(
            'multi_modal_data must be {"image": one or a list}.', "multi_modal_data"
        )
    images = data.get("image")
    if not isinstance(images, list | tuple):
        images = [] if images is None else [images]
    return [ImageSource(image) for image in images]


def _is_image_slot(token: int) -> bool:
    """Until an image's plan is known, a negative id holds its place; see `image_slot`."""
    return token < 0


def _slots_match(encoded: Encoded, images: int) -> bool:
    slots = sorted(filter(_is_image_slot, encoded.token_ids), reverse=True)
    return slots == [image_slot(index) for index in range(images)]


def _expand(encoded: Encoded, images: list[PlannedImage]) -> Prompt:
    by_slot = {image_slot(index): image for index, image in enumerate(images)}
    token_ids: list[int] = []
    placed = []
    for token in encoded.token_ids:
        if _is_image_slot(token):
            placed.append(replace(by_slot[token], start=len(token_ids)))
            token_ids += by_slot[token].plan.token_ids
        else:
            token_ids.append(token)
    return Prompt(token_ids, encoded.text, placed)


def _find_runs(token_ids: list[int], images: list[PlannedImage]) -> list[PlannedImage] | None:
    """For ids that a processor has already expanded: each planned run, exactly and in order."""
    placed, start, rest = [], 0, []
    for image in images:
        run = list(image.plan.token_ids)
        while token_ids[start : start + 1] != run[:1] or token_ids[start : start + len(run)] != run:
            if start >= len(token_ids):
                return None
            rest.append(token_ids[start])
            start += 1
        placed.append(replace(image, start=start))
        start += len(run)
    placeholders = {i.plan.token_ids[min(i.plan.feature_positions, default=0)] for i in images}
    return placed if placeholders.isdisjoint([*rest, *token_ids[start:]]) else None
