"""mmcore serve"""

from __future__ import annotations

import argparse
from typing import Any

from mmcore.args import EngineArgs, ServerArgs
from mmcore.cli.flags import add_flags, read_flags
from mmcore.errors import StartupError


def add_command(commands: Any) -> None:
    summary = "start an OpenAI-compatible server"
    others = "vLLM's other flags are logged as having no effect, or refused with a remedy."
    parser = commands.add_parser("serve", help=summary, description=summary, epilog=others)
    parser.set_defaults(run=run)
    parser.add_argument("named_model", nargs="?", metavar="MODEL", help="the same as --model")
    parser.add_argument("--config", metavar="FILE", help="flags in YAML; the command line wins")
    add_flags(parser, "server", ServerArgs)
    add_flags(parser, "engine", EngineArgs)


def run(options: argparse.Namespace) -> None:
    if options.named_model:
        if getattr(options, "model", options.named_model) != options.named_model:
            raise StartupError(
                f"Both {options.named_model} and {options.model} are named. Give one model."
            )
        options.model = options.named_model
    if options.config is not None:
        from mmcore.cli.config_file import read_config

        in_file = read_config(options.config, EngineArgs, ServerArgs)
        options = argparse.Namespace(**{**in_file, **vars(options)})
    engine, server = read_flags(options, EngineArgs), read_flags(options, ServerArgs)
    engine._check_adapter_names(server.served_model_name or [engine.model])

    from mmcore.inputs import heap
    from mmcore.processes.importing import permanent_imports
    from mmcore.processes.launching import launching_early

    heap.use_one_arena()  # a launch starts a thread
    with launching_early(engine):
        with permanent_imports():
            from mmcore.server.run import serve
        serve(engine, server)
