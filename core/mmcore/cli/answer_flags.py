"""The flags that `batch` and `chat` share."""

from __future__ import annotations

import argparse
import math

from mmcore.cli.parser import count
from mmcore.errors import InvalidRequest, StartupError


def add_answer_flags(parser: argparse.ArgumentParser, *, max_tokens: str, temperature: str) -> None:
    """The arguments describe the defaults."""
    parser.add_argument(
        "--detail", choices=("auto", "low", "high"), help="low uses the fewest tokens for an image"
    )
    parser.add_argument(
        "--fps", type=float, metavar="X", help="frames to take from each second of a video"
    )
    parser.add_argument(
        "--num-frames",
        type=count,
        metavar="N",
        help="frames to take from a video (default: the model's, thinned to fit the context)",
    )
    parser.add_argument(
        "--max-tokens", type=count, metavar="N", help=f"in an answer (default: {max_tokens})"
    )
    parser.add_argument("--temperature", type=float, metavar="X", help=f"default: {temperature}")
    parser.add_argument(
        "--skip-special-tokens",
        action=argparse.BooleanOptionalAction,
        help="leave them out of answers; by default they are kept, as some models answer in them",
    )


def check_answer_flags(options: argparse.Namespace, *texts: str | None) -> None:
    """Refuses bad values before the model is loaded."""
    from mmcore.sampling_params import SamplingParams

    if options.max_tokens is not None and options.max_tokens < 1:
        raise StartupError("--max-tokens must be at least 1.")
    if options.fps is not None and not 0 < options.fps < math.inf:
        raise StartupError("--fps must be a positive number, such as 2 or 0.5.")
    if options.num_frames is not None and options.num_frames < 1:
        raise StartupError("--num-frames must be at least 1.")
    try:
        SamplingParams(temperature=options.temperature or 0)
        "".join(filter(None, texts)).encode()
    except InvalidRequest as error:
        raise StartupError(str(error)) from None
    except UnicodeEncodeError:
        raise StartupError("The prompt is not UTF-8. Set the terminal to that encoding.") from None


def video_rates(options: argparse.Namespace) -> dict[str, float]:
    """Those of `fps` and `num_frames` that were given."""
    given = {name: getattr(options, name) for name in ("fps", "num_frames")}
    return {name: value for name, value in given.items() if value is not None}
