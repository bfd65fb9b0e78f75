"""mmcore batch"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmcore.args import EngineArgs
from mmcore.cli.answer_flags import add_answer_flags, check_answer_flags, video_rates
from mmcore.cli.flags import add_flags, read_flags
from mmcore.errors import StartupError

if TYPE_CHECKING:
    from mmcore.batch.job import Job

_MAX_TOKENS = 2048
_FOR_FILES = (
    "prompt", "schema", "detail", "max_tokens", "temperature", "skip_special_tokens", "fps",
    "num_frames", "videos", "animations_as_videos",
)  # fmt: skip
_OTHER_FORMATS = (".xlsx", ".xls", ".ods", ".tsv", ".parquet", ".gz")


def add_command(commands: Any) -> None:
    summary = "work through images, PDFs, videos or requests; the same command resumes"
    parser = commands.add_parser("batch", help=summary, description=summary, allow_abbrev=False)
    parser.set_defaults(run=run)
    parser.add_argument(
        "inputs",
        nargs="+",
        metavar="INPUT",
        help="a folder, a glob, a CSV manifest, or a JSONL file in OpenAI's batch format",
    )
    parser.add_argument(
        "--output", "-o", required=True, type=Path, metavar="FILE", help="out.jsonl or out.csv"
    )
    parser.add_argument("--prompt", metavar="TEXT", help="what to ask of each image, page or video")
    parser.add_argument("--schema", type=Path, metavar="FILE", help="a JSON Schema for the answers")
    parser.add_argument(
        "--keep-columns",
        nargs="*",
        metavar="NAME",
        help="carry these columns of a manifest into the output; with no name, all of them",
    )
    parser.add_argument(
        "--videos",
        action=argparse.BooleanOptionalAction,
        help="answer the videos in a folder or glob (default: if the model takes video)",
    )
    parser.add_argument(
        "--animations-as-videos",
        action="store_true",
        default=None,
        help="take an animated GIF, WebP or PNG as a video, not as its first frame",
    )
    add_answer_flags(parser, max_tokens=str(_MAX_TOKENS), temperature="0")
    add_flags(parser, "engine", EngineArgs)


def run(options: argparse.Namespace) -> None:
    from mmcore.batch.job import run_job
    from mmcore.log import show_logs

    show_logs()
    engine = read_flags(options, EngineArgs)
    check_answer_flags(options, options.prompt)
    if options.output.suffix.lower() in _OTHER_FORMATS:
        raise StartupError(f"{options.output.suffix} cannot be written. Use .jsonl or .csv.")
    try:
        run_job(_job(options, engine), engine, options.output.expanduser())
    except KeyboardInterrupt:
        print("Stopped. The same command resumes.", file=sys.stderr)
        raise


def _job(options: argparse.Namespace, engine: EngineArgs) -> Job:
    from mmcore.batch.answerer import Question
    from mmcore.batch.files_job import FilesJob
    from mmcore.batch.inputs import open_input
    from mmcore.batch.manifest import Manifest
    from mmcore.batch.schema import read_schema
    from mmcore.batch.videos import VideoPolicy

    videos = VideoPolicy(
        engine,
        options.output.expanduser(),
        wanted=options.videos,
        animations=bool(options.animations_as_videos),
    )
    source = open_input(options.inputs, videos=videos.begun_with_videos)
    as_csv = options.output.suffix.lower() == ".csv"
    if isinstance(source, Manifest):
        if options.videos is False:
            raise StartupError("--no-videos is for a folder or a glob. Edit the manifest instead.")
        source.keep_columns(options.keep_columns)
    elif options.keep_columns is not None:
        raise StartupError("--keep-columns is for a CSV manifest. Give one, or leave the flag out.")
    if not isinstance(source, Path):
        engine._refuse_named_adapters("A batch of files")
        question = Question(
            prompt=options.prompt,
            schema=options.schema and read_schema(options.schema.expanduser()),
            low_detail=options.detail == "low",
            max_tokens=options.max_tokens or _MAX_TOKENS,
            temperature=options.temperature or 0.0,
            skip_special_tokens=_skips_special_tokens(options),
            video_rates=video_rates(options),
        )
        return FilesJob(source, question, videos, as_csv=as_csv)

    from mmcore.batch.requests_job import RequestsJob

    for name in _FOR_FILES:
        if getattr(options, name) is not None:
            raise StartupError(
                f"{source} holds whole requests, so --{name.replace('_', '-')} does not apply. "
                f"Leave it out."
            )
    if as_csv:
        raise StartupError("Requests are answered in OpenAI's format. Name a .jsonl --output.")
    engine._check_adapter_names([engine.model])
    return RequestsJob(source, engine.model, engine._named_adapters)


def _skips_special_tokens(options: argparse.Namespace) -> bool:
    """Without the flag, a batch goes on as it was begun, so that its rows are alike."""
    from mmcore.batch.output import earlier_setting
    from mmcore.log import logger

    if options.skip_special_tokens is not None:
        return bool(options.skip_special_tokens)
    skips = bool(earlier_setting(options.output.expanduser(), "skip_special_tokens"))
    if skips:
        logger.info("%s was begun without special tokens, and goes on so.", options.output)
    return skips
