"""Request bodies: OpenAI's fields and vLLM's additions. A null means the default."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictInt, StrictStr, model_validator

from mmcore.grammar.tools import read_tools
from mmcore.inputs.colour import Colour
from mmcore.inputs.prompts import PromptBuilder
from mmcore.sampling_params import RepetitionDetectionParams, RequestOutputKind, SamplingParams
from mmcore.server.formats import FormatFields
from mmcore.server.other_fields import (
    WHEN_ANSWERING,
    WHEN_TOKENIZING,
    check_other_fields,
    note_idle_field,
)
from mmcore.server.thinking import ThinkingFields
from mmcore.tokenizing.base import ChatOptions

T = TypeVar("T")
# Describing every wrong item of a long list would hold the interpreter lock for many seconds.
_List = Annotated[list[T], Field(fail_fast=True)]
_Map = Annotated[dict[str, T], Field(fail_fast=True)]
_Messages = Annotated[
    _List[dict[str, Any]],
    Field(examples=[[{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]]),
]


class Body(BaseModel):
    model_config = ConfigDict(extra="allow", protected_namespaces=())

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value is not None}


class ModelBody(Body):
    model: str | None = None

    def refuse_unsupported(self) -> None:
        check_other_fields(self.model_extra or {}, WHEN_TOKENIZING)


_Level = Annotated[int, Field(ge=0, le=255)]


class _Closed(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown(cls, data: Any) -> Any:
        """pydantic's own check would describe every unknown key, however many."""
        for key in data if isinstance(data, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"{key!r:.60} is not supported")
        return data


class ImageDecoding(_Closed):
    rgba_background_color: tuple[_Level, _Level, _Level] | None = None


class MediaDecoding(_Closed):
    image: ImageDecoding = ImageDecoding()
    video: Any = None
    audio: Any = None

    @model_validator(mode="after")
    def _note_other_media(self) -> MediaDecoding:
        if "audio" in self.model_fields_set:
            note_idle_field("media_io_kwargs.audio", "requests hold no audio")
        return self


class ChatFields(Body, ThinkingFields):
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    mm_processor_kwargs: dict[str, Any] | None = None
    max_image_tokens: Annotated[int, Field(ge=1)] | None = None
    media_io_kwargs: MediaDecoding = MediaDecoding()
    tools: _List[dict[str, Any]] = []
    tool_choice: str | dict[str, Any] = "auto"

    @property
    def image_settings(self) -> dict[str, Any]:
        limit = {"max_image_tokens": self.max_image_tokens} if self.max_image_tokens else {}
        return {**(self.mm_processor_kwargs or {}), **limit}

    @property
    def background(self) -> Colour | None:
        return self.media_io_kwargs.image.rgba_background_color

    def chat_options(self, prompts: PromptBuilder) -> ChatOptions:
        thinking = self.thinking_variables(can_think=prompts.can_think)
        options = ChatOptions(
            self.add_generation_prompt,
            self.continue_final_message,
            template_kwargs={**thinking, **self.chat_template_kwargs},
            tools=() if self.tool_choice == "none" else read_tools(self.tools),
        )
        return prompts.without_idle_tools(options) if self.tool_choice == "auto" else options


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class SamplingFields(Body):
    """Those that SamplingParams takes as they are; it checks their ranges."""

    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: StrictStr | _List[StrictStr] | None = None
    stop_token_ids: _List[int] | None = None
    allowed_token_ids: _List[int] | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    repetition_detection: RepetitionDetectionParams | None = None
    logit_bias: _Map[Annotated[float, Field(ge=-100, le=100)]] | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    prompt_logprobs: int | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None


class GenerationBody(ModelBody, SamplingFields, FormatFields):
    max_tokens: int | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] = "left"
    cache_salt: str = ""
    priority: int = 0

    def refuse_unsupported(self) -> None:
        extra = dict(self.model_extra or {})
        for name in self._idle_here(extra):
            extra[name] = None
        check_other_fields(extra, WHEN_ANSWERING)

    def _idle_here(self, extra: Mapping[str, Any]) -> list[str]:
        """Fields that would be refused, but that the rest of this request makes harmless."""
        idle = {
            "tools": extra.get("tool_choice") == "none",
            "functions": extra.get("function_call") == "none",
            "best_of": extra.get("best_of") == self.n or self.temperature == 0,
        }
        return [name for name in extra if idle.get(name)]

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def sampling_params(self, defaults: Mapping[str, Any], **own: Any) -> SamplingParams:
        given = {name: getattr(self, name) for name in SamplingFields.model_fields}
        given = {name: value for name, value in given.items() if value is not None}
        kind = RequestOutputKind.DELTA if self.stream else RequestOutputKind.FINAL_ONLY
        return SamplingParams(
            **{**defaults, **given, **own}, output_kind=kind, structured_outputs=self.structure()
        )


class ChatBody(GenerationBody, ChatFields):
    messages: _Messages
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0)] = 0
    parallel_tool_calls: bool = True
    return_prompt_text: bool = False

    def _idle_here(self, extra: Mapping[str, Any]) -> list[str]:
        """vLLM echoes only a last message whose speaker goes on."""
        last_role = self.messages[-1].get("role") if self.messages else None
        new_speaker = self.add_generation_prompt and last_role != "assistant"
        return super()._idle_here(extra) + (["echo"] if new_speaker and "echo" in extra else [])


class CompletionBody(GenerationBody):
    prompt: StrictStr | _List[StrictStr] | _List[StrictInt] | _List[_List[StrictInt]]
    logprobs: int | None = None
    echo: bool = False
    add_special_tokens: bool = True


class TokenizeBody(ModelBody, ChatFields):
    prompt: str | None = None
    messages: _Messages | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeBody(ModelBody):
    tokens: _List[Annotated[int, Field(ge=0, lt=2**31)]]
