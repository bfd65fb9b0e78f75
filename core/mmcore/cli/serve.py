"""mmcore serve"""

from __future__ import annotations

import argparse
from typing import Any

from mmcore.cli.flags import add_engine_flags, engine_args
from mmcore.errors import StartupError


def add_command(commands: Any) -> None:
    summary = "start an OpenAI-compatible server"
    parser = commands.add_parser("serve", help=summary, description=summary, allow_abbrev=False)
    parser.set_defaults(run=run)
    parser.add_argument("named_model", nargs="?", metavar="MODEL", help="the same as --model")
    group = parser.add_argument_group("server")
    group.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    group.add_argument("--port", type=int, default=8000, help="default: %(default)s; 0 picks one")
    group.add_argument(
        "--served-model-name", nargs="+", metavar="NAME", help="what clients call the model"
    )
    add_engine_flags(parser)


def run(options: argparse.Namespace) -> None:
    if options.named_model:
        if getattr(options, "model", options.named_model) != options.named_model:
            raise StartupError(
                f"Both {options.named_model} and {options.model} are named. Give one model."
            )
        options.model = options.named_model
    args = engine_args(options)

    from mmcore.server.run import serve

    serve(args, options.host, options.port, options.served_model_name or [args.model])
