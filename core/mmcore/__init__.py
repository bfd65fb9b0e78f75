"""mmcore serves vision-language models. Names load on first use, so importing it is instant."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mmcore.compat import import_paths
from mmcore.version import __version__ as __version__

if TYPE_CHECKING:
    from mmcore.api.async_engine import AsyncLLMEngine as AsyncLLMEngine
    from mmcore.api.llm import LLM as LLM
    from mmcore.api.llm_engine import LLMEngine as LLMEngine
    from mmcore.args import AsyncEngineArgs as AsyncEngineArgs
    from mmcore.args import EngineArgs as EngineArgs
    from mmcore.errors import EngineError as EngineError
    from mmcore.errors import InvalidRequest as InvalidRequest
    from mmcore.errors import StartupError as StartupError
    from mmcore.inputs.adapters import LoRARequest as LoRARequest
    from mmcore.outputs import CompletionOutput as CompletionOutput
    from mmcore.outputs import Logprob as Logprob
    from mmcore.outputs import RequestOutput as RequestOutput
    from mmcore.outputs import ToolCall as ToolCall
    from mmcore.outputs import VideoUsage as VideoUsage
    from mmcore.prompt_types import PromptType as PromptType
    from mmcore.prompt_types import TextPrompt as TextPrompt
    from mmcore.prompt_types import TokensPrompt as TokensPrompt
    from mmcore.sampling_params import RepetitionDetectionParams as RepetitionDetectionParams
    from mmcore.sampling_params import RequestOutputKind as RequestOutputKind
    from mmcore.sampling_params import SamplingParams as SamplingParams
    from mmcore.sampling_params import StructuredOutputsParams as StructuredOutputsParams

_HOMES = {
    "LLM": "api.llm",
    "LLMEngine": "api.llm_engine",
    "AsyncLLMEngine": "api.async_engine",
    "EngineArgs": "args",
    "AsyncEngineArgs": "args",
    "SamplingParams": "sampling_params",
    "StructuredOutputsParams": "sampling_params",
    "RepetitionDetectionParams": "sampling_params",
    "RequestOutputKind": "sampling_params",
    "LoRARequest": "inputs.adapters",
    "PromptType": "prompt_types",
    "TextPrompt": "prompt_types",
    "TokensPrompt": "prompt_types",
    "RequestOutput": "outputs",
    "CompletionOutput": "outputs",
    "ToolCall": "outputs",
    "Logprob": "outputs",
    "VideoUsage": "outputs",
    "InvalidRequest": "errors",
    "StartupError": "errors",
    "EngineError": "errors",
}
__all__ = list(_HOMES)

import_paths.install()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mmcore' has no attribute {name!r}")
    return getattr(import_module(f"mmcore.{_HOMES[name]}"), name)
