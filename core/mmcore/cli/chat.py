"""mmcore chat"""

from __future__ import annotations

import argparse
import os
import sys
from contextlib import closing
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from mmcore.args import EngineArgs
from mmcore.cli.answer_flags import add_answer_flags, check_answer_flags, video_rates
from mmcore.cli.flags import add_flags, read_flags
from mmcore.errors import StartupError

if TYPE_CHECKING:
    from mmcore.chat.conversation import Model


def add_command(commands: Any) -> None:
    summary = "ask about images, PDFs and videos, once or in a conversation"
    parser = commands.add_parser("chat", help=summary, description=summary, allow_abbrev=False)
    parser.set_defaults(run=run)
    parser.add_argument(
        "words",
        nargs="*",
        metavar="PROMPT",
        help="- stands for standard input; with no prompt, a conversation starts",
    )
    for flag, what in ("--image", "an image or a PDF"), ("--video", "a video or an animation"):
        parser.add_argument(
            flag,
            action="append",
            dest="files",  # one list, so that they keep their order
            default=[],
            type=lambda name, flag=flag: (name, flag == "--video"),
            metavar="FILE",
            help=f"{what}, as a path or a URL; repeatable",
        )
    parser.add_argument("--system-prompt", metavar="TEXT")
    add_answer_flags(parser, max_tokens="what the context has room for", temperature="the model's")
    parser.add_argument("--url", help="ask this server instead of loading a model")
    parser.add_argument("--api-key", metavar="KEY", help="the server's; or set MMCORE_API_KEY")
    add_flags(parser, "engine", EngineArgs)


def run(options: argparse.Namespace) -> int:
    from mmcore.chat.conversation import Conversation
    from mmcore.chat.terminal import answer_once, converse, read_prompt

    prompt = read_prompt(options.words) if options.words else None
    check_answer_flags(options, prompt, options.system_prompt)
    conversation = Conversation(options.system_prompt, options.detail, video_rates(options))
    for name, as_video in options.files:
        conversation.attach(name, as_video=as_video)
    with closing(_model(options)) as model:
        try:
            if prompt is None:
                return converse(model, conversation)
            return answer_once(model, conversation, prompt)
        except BrokenPipeError:  # as under `| head`; the flush at exit must not fail too
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 0


def _model(options: argparse.Namespace) -> Model:
    given = {n: getattr(options, n) for n in ("max_tokens", "temperature", "skip_special_tokens")}
    sampling = {name: value for name, value in given.items() if value is not None}
    if options.url is None:
        from mmcore.chat.local import LocalModel

        if options.api_key:
            raise StartupError("--api-key is for a server. Give its --url too.")
        engine = read_flags(options, EngineArgs)
        engine._refuse_named_adapters("A chat")
        return LocalModel(engine, sampling)

    from mmcore.chat.remote import RemoteModel

    for field in fields(EngineArgs):
        if field.name in options and field.name not in ("model", "seed"):
            flag = field.name.replace("_", "-")
            raise StartupError(
                f"--{flag} has no effect on a running server. Leave it or --url out."
            )
    sampling |= {"seed": options.seed} if "seed" in options else {}
    if rates := video_rates(options):  # where vLLM reads them
        sampling["media_io_kwargs"] = {"video": rates}
    key = options.api_key or os.environ.get("MMCORE_API_KEY")
    return RemoteModel(options.url, key, getattr(options, "model", None), sampling)
