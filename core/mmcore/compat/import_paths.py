"""vLLM's module paths that published scripts use, as aliases of our own modules.

Python asks this finder last, so it sees only modules that have no file.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType

_HELPERS = "from mmcore.api.script_helpers import"
_PARSER = "from mmcore.cli.parser import FlagParser as FlexibleArgumentParser"
_RUN = "import sys, mmcore.cli\nif __name__ == '__main__': sys.exit(mmcore.cli.main({}))"

# From each path under `mmcore` to its source.
ALIASES = {
    "engine.arg_utils": "from mmcore import AsyncEngineArgs, EngineArgs",
    "engine.llm_engine": "from mmcore import LLMEngine",
    "engine.async_llm_engine": "from mmcore import AsyncLLMEngine",
    "v1.engine.llm_engine": "from mmcore import LLMEngine",
    "v1.engine.async_llm": "from mmcore import AsyncLLMEngine as AsyncLLM",
    "entrypoints.llm": "from mmcore import LLM",
    "inputs.data": "from mmcore.prompt_types import PromptType, TextPrompt, TokensPrompt",
    "logprobs": "from mmcore import Logprob",
    "sequence": "from mmcore import Logprob",
    "lora.request": f"{_HELPERS} LoRARequest",
    "multimodal.image": f"{_HELPERS} convert_image_mode",
    "multimodal.utils": (
        f"{_HELPERS} encode_image_base64, fetch_image\n"
        f"{_HELPERS} encode_video_base64, encode_video_url, fetch_video"
    ),
    "utils": f"{_PARSER}\n{_HELPERS} random_uuid",
    "utils.argparse_utils": _PARSER,
    "entrypoints.openai.api_server": _RUN.format("['serve', *sys.argv[1:]]"),
    "entrypoints.cli.main": _RUN.format(""),
}


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, alias = name.partition(".")
        is_package = any(other.startswith(f"{alias}.") for other in ALIASES)
        if package != "mmcore" or not (is_package or alias in ALIASES):
            return None
        return ModuleSpec(name, self, is_package=is_package)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Python makes a plain module."""

    def exec_module(self, module: ModuleType) -> None:
        exec(self.get_code(module.__name__), vars(module))

    def get_code(self, name: str) -> CodeType:
        """`python -m` calls this too."""
        return compile(ALIASES.get(name.removeprefix("mmcore."), ""), f"<{name}>", "exec")


def install() -> None:
    sys.meta_path.append(_Finder())
