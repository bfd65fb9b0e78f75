"""Builds a prompt's token ids from text, ids or messages, without decoding any picture."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from mmcore.args import EngineArgs, image_background
from mmcore.errors import ContextOverflow, InvalidRequest
from mmcore.family import Family
from mmcore.family.video_options import DO_SAMPLE_FRAMES, for_one_video, rates_in, with_settings
from mmcore.grammar.constraint import Thoughts
from mmcore.inputs import heap
from mmcore.inputs.budget import Budget, Reservations
from mmcore.inputs.colour import Colour
from mmcore.inputs.image_pipeline import ImagePipeline, PlannedImage
from mmcore.inputs.messages import ImageSource, VideoPart, read_conversation
from mmcore.inputs.placing import Prompt as Prompt
from mmcore.inputs.placing import count_slots, expand, find_runs, slots_match
from mmcore.inputs.reshaping import ConversationFitter
from mmcore.inputs.sources import SourceLoader, is_list_of_urls
from mmcore.inputs.thinking import EFFORT, expect_thoughts
from mmcore.inputs.video import split_videos
from mmcore.inputs.video_pipeline import PlannedVideo, VideoInput, VideoPipeline
from mmcore.log import note_no_effect
from mmcore.sampling_params import token_id_list
from mmcore.tokenizing.base import ChatOptions, Encoded, video_slot
from mmcore.tokenizing.literal import strings_in

# Tokenizing takes about 100 bytes a character, so text that could never fit is refused unread.
_CHARACTERS_PER_TOKEN = 32
_LEAST_TEXT_LIMIT = 1 << 20
_TEXT_LIMITS_PER_REQUEST = 32
_LONG_TEXT = 1 << 16
# Frames a second, where a client that has taken them does not say. Each is its clients' default.
_JPEG_FPS, _LISTED_FPS = 1, 2.0


class PromptBuilder:
    def __init__(
        self,
        args: EngineArgs,
        family: Family,
        images: ImagePipeline,
        videos: VideoPipeline,
        context: int,
    ) -> None:
        self._family = family
        self._tokenizer = family.tokenizer
        self._sources = SourceLoader(args, family, images)
        self._images, self._videos = images, videos
        self._video_decoding = (args.media_io_kwargs or {}).get("video") or {}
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
        max_tokens: int | None = None,
    ) -> Prompt:
        """Text, token ids, or vLLM's dictionary with `prompt` or `prompt_token_ids`.

        Videos are thinned to leave room for an answer of `max_tokens`.
        """
        if isinstance(prompt, Prompt):
            return prompt
        reservations = reservations or Reservations()
        ids_field = "prompt_token_ids" if isinstance(prompt, Mapping) else "prompt"
        if not isinstance(prompt, Mapping):
            prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
        sources, parts = _attached(prompt.get("multi_modal_data"))
        self._sources.check_videos(len(parts))
        ids: list[int] | None
        if prompt.get("prompt_token_ids") is not None:
            ids = token_id_list(ids_field, prompt["prompt_token_ids"])
            encoded = Encoded(self._tokenizer.mark_images(ids), prompt.get("prompt"))
            if parts and not count_slots(encoded)[1]:  # the marker may be plain text
                text = self._tokenizer.decode(ids)
                if str(self._family.claim.video_marker) in text:
                    ids, add_special_tokens = None, False
                    encoded = self._tokenizer.encode_prompt(text, add_special_tokens)
        elif isinstance(prompt.get("prompt"), str):
            ids, tokenizer = None, self._tokenizer
            lacks_videos = self._family.claim.video_marker and not parts
            encode = tokenizer.encode_without_videos if lacks_videos else tokenizer.encode_prompt
            with self._room_to_tokenize(prompt["prompt"], "prompt", reservations):
                encoded = encode(prompt["prompt"], add_special_tokens)
        else:
            raise InvalidRequest(
                'A prompt is a string, or a dict with "prompt" (a string) or "prompt_token_ids".',
                "prompt",
            )
        settings, salt = prompt.get("mm_processor_kwargs"), str(prompt.get("cache_salt") or "")
        images = self._plan_images(sources, settings, has_videos=bool(parts))
        inputs = self._video_inputs(parts, settings, reservations)
        if slots_match(encoded, len(images), len(inputs)):
            videos = self._plan_videos(inputs, encoded, images, max_tokens)
            if any(map(any, around := _around(videos))):
                encoded = self._with_text_around(encoded, around, add_special_tokens, ids is None)
            return replace(expand(encoded, images, videos), cache_salt=salt)
        if ids and (images or inputs):
            whole = [replace(video, may_thin=False) for video in inputs]
            if found := find_runs(ids, encoded, images, self._videos.plan(whole, 0, None)):
                return replace(found, cache_salt=salt)
        raise self._marker_error(encoded, len(images), len(inputs))

    def _marker_error(self, encoded: Encoded, images: int, videos: int) -> InvalidRequest:
        claim, (image_markers, video_markers) = self._family.claim, count_slots(encoded)
        kind, markers, count, marker = (
            ("image", image_markers, images, claim.image_marker)
            if video_markers == videos
            else ("video", video_markers, videos, claim.video_marker)
        )
        return InvalidRequest(
            f"The prompt has {markers} {kind} marker(s) and {count} {kind}(s). Write {marker} "
            f"once for each {kind}, where it belongs.",
            "prompt",
        )

    def _with_text_around(
        self,
        encoded: Encoded,
        around: Sequence[tuple[str, str]],
        add_special_tokens: bool,
        is_text: bool,
    ) -> Encoded:
        """Writes what a raw prompt's videos need before and after their markers."""
        tokenizer, marker = self._tokenizer, str(self._family.claim.video_marker)
        first, *rest = (encoded.text or "").split(marker)
        if is_text and len(rest) == len(around):
            pairs = zip(around, rest, strict=True)
            text = first + "".join(f"{start}{marker}{end}{more}" for (start, end), more in pairs)
            return replace(tokenizer.encode_prompt(text, add_special_tokens), text=encoded.text)
        runs = {
            video_slot(index): [*tokenizer.encode(start), video_slot(index), *tokenizer.encode(end)]
            for index, (start, end) in enumerate(around)
        }
        ids = [new for token in encoded.token_ids for new in runs.get(token, [token])]
        return replace(encoded, token_ids=ids)

    def from_messages(
        self,
        messages: Any,
        options: ChatOptions,
        image_settings: Mapping[str, Any] | None = None,
        reservations: Reservations | None = None,
        background: Colour | None = None,
        *,
        video_decoding: Any = None,
        max_tokens: int | None = None,
    ) -> Prompt:
        """`video_decoding` is the `video` of the request's `media_io_kwargs`."""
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
        self._sources.check_videos(len(parts := conversation.videos))
        if any(source.file_name for source in conversation.images):
            conversation = self._sources.with_files_opened(conversation, reservations)
        options = replace(options, template=options.template or self._family.chat_template)

        def encode(around: Sequence[tuple[str, str]] = ()) -> tuple[Encoded, Thoughts | None]:
            text = [conversation.messages, variables]
            with self._room_to_tokenize(text, "messages", reservations):
                own = replace(self._with_known_effort(options), around_videos=around)
                encoded = self._fitter.encode(conversation.messages, own)
            if not slots_match(encoded, len(conversation.images), len(parts)):
                raise InvalidRequest(
                    f"The chat template placed {sum(count_slots(encoded))} of the "
                    f"{len(conversation.images) + len(parts)} image(s) and video(s). Put them in "
                    f"user messages.",
                    "messages",
                )
            return expect_thoughts(encoded, options, self._family.thinking_format, self._tokenizer)

        encoded, thoughts = encode()
        sources = self._sources.loaded(conversation.images, reservations)
        images = self._plan_images(sources, image_settings, background, has_videos=bool(parts))
        inputs = self._video_inputs(parts, image_settings, reservations, background, video_decoding)
        videos = self._plan_videos(inputs, encoded, images, max_tokens)
        if any(map(any, around := _around(videos))):
            encoded, thoughts = encode(around)
        return replace(expand(encoded, images, videos), thoughts=thoughts)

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
        *,
        has_videos: bool,
    ) -> list[PlannedImage]:
        self._sources.check_count(len(sources))
        if not sources:
            if settings and not has_videos:
                note_no_effect("An image setting", "its prompt holds no image")
            return []
        options = [self._family.image_options(low, settings) for low in (False, True)]
        return [
            self._images.plan(
                source.content, number, options[source.low_detail], background or self._background
            )
            for number, source in enumerate(sources, 1)
        ]

    def _video_inputs(
        self,
        parts: Sequence[VideoPart],
        settings: Mapping[str, Any] | None,
        reservations: Reservations,
        background: Colour | None = None,
        decoding: Any = None,
    ) -> list[VideoInput]:
        inputs = []
        for index, part in enumerate(parts):
            asked = with_settings(for_one_video(settings or {}, index, len(parts)), part.settings)
            own = with_settings(rates_in(decoding), asked)
            options = self._family.video_options(part.low_detail, own)
            if is_list_of_urls(part.content) and not options.settings.get(DO_SAMPLE_FRAMES):
                options = replace(options, fps=options.fps or _LISTED_FPS)
            # Beside `frames_indices`, the rate in `decoding` is the original's, so it goes first.
            rate = rates_in(decoding).get("fps") or options.fps or _JPEG_FPS
            about = {**self._video_decoding, **(decoding or {}), "fps": rate}
            source = self._sources.load_video(part.content, index + 1, about, reservations)
            colour, may_thin = background or self._background, not asked.get("num_frames")
            inputs.append(VideoInput(source, index + 1, options, colour, may_thin))
        return inputs

    def _plan_videos(
        self,
        inputs: Sequence[VideoInput],
        encoded: Encoded,
        images: Sequence[PlannedImage],
        max_tokens: int | None,
    ) -> list[PlannedVideo]:
        others = len(encoded.token_ids) + sum(len(image.plan.token_ids) for image in images)
        return self._videos.plan(inputs, others, max_tokens) if inputs else []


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


def _attached(data: Any) -> tuple[list[ImageSource], list[VideoPart]]:
    if data is None:
        return [], []
    if not isinstance(data, Mapping) or data.keys() - {"image", "video"}:
        raise InvalidRequest(
            'multi_modal_data may have "image" and "video", each with one or a list.',
            "multi_modal_data",
        )
    images, videos = data.get("image"), data.get("video")
    if not isinstance(images, list | tuple):
        images = [] if images is None else [images]
    if not is_list_of_urls(videos):
        videos = [] if videos is None else split_videos(videos)
    return [*map(ImageSource, images)], [*map(VideoPart, videos or ())]


def _around(videos: Sequence[PlannedVideo]) -> list[tuple[str, str]]:
    return [(video.layout.plan.before, video.layout.plan.after) for video in videos]
