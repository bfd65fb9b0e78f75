"""Reads golden files, and compares an engine's answers with their cases."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmcore.outputs import RequestOutput
from mmcore.testing.requests import data_url, greedy, logprobs_of

if TYPE_CHECKING:
    from mmcore.api.llm import LLM


def read_golden(file: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """A golden file's cases, with images as data URLs and runs of prompt ids written out."""
    path = Path(file).absolute()
    cases: list[dict[str, Any]] = json.loads(path.read_bytes())
    for case in cases:
        case["prompt_token_ids"] = expand_runs(case["prompt_token_ids"])
        for image in (part["image_url"] for part in image_parts(case["messages"])):
            if image["url"].startswith("data:"):
                continue
            if not (found := find_image(path, image["url"])):
                raise FileNotFoundError(
                    f"{path} names the image {image['url']}. Put it beside that file, or in an "
                    f"images folder beside or above it."
                )
            image["url"] = data_url(found.read_bytes())
    return cases


def check_golden(
    llm: LLM, cases: Iterable[Mapping[str, Any]], *, tolerance: float = 0.002
) -> list[RequestOutput]:
    """Answer the cases in one batch, and raise AssertionError unless each is as it states.

    Prompts and tokens must be equal, and logprobs within `tolerance`. Returns the results.
    """
    __tracebackhide__ = True
    cases = list(cases)
    if not cases:
        raise ValueError("There is no case to check. Give at least one.")
    params = [greedy(len(case["output_token_ids"]), logprobs=0) for case in cases]
    results = llm.chat([case["messages"] for case in cases], params, use_tqdm=False)
    for index, (case, result) in enumerate(zip(cases, results, strict=True)):
        if difference := _difference(case, result, tolerance):
            raise AssertionError(f"In the case {case.get('name', index)!r}, {difference}.")
    return results


def _difference(case: Mapping[str, Any], result: RequestOutput, tolerance: float) -> str | None:
    if result.error:
        return f"the request failed: {result.error}"
    ours, theirs = list(result.prompt_token_ids), case["prompt_token_ids"]
    pairs = zip(ours, theirs, strict=True)
    if len(ours) != len(theirs) or any(own != other and other >= 0 for own, other in pairs):
        return f"the prompt is {ours}, not {theirs}"
    [output] = result.outputs
    if list(output.token_ids) != list(case["output_token_ids"]):
        return f"the tokens are {output.token_ids}, not {case['output_token_ids']}"
    steps = zip(logprobs_of(output), case["output_logprobs"], strict=True)
    if not all(abs(own - other) <= tolerance for own, other in steps):
        return f"the logprobs are {logprobs_of(output)}, not {case['output_logprobs']}"
    return None


def expand_runs(stored: Sequence[int | list[int]]) -> list[int]:
    runs = (run if isinstance(run, list) else [run, 1] for run in stored)
    return [token for token, count in runs for _ in range(count)]


def image_parts(messages: Sequence[Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
    for message in messages:
        parts = message["content"] if isinstance(message["content"], list) else []
        yield from (part for part in parts if part["type"] == "image_url")


def find_image(golden_file: Path, name: str) -> Path | None:
    folders = (golden_file.parent, *(parent / "images" for parent in golden_file.parents))
    return next((folder / name for folder in folders if (folder / name).is_file()), None)
