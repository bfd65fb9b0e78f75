"""mmcore plugin"""

from __future__ import annotations

import argparse
from collections import Counter
from pathlib import Path
from typing import Any

from mmcore.args import EngineArgs
from mmcore.cli.flags import add_flags, read_flags
from mmcore.errors import StartupError


def add_command(commands: Any) -> None:
    summary = "start, check and list model plugins"
    parser = commands.add_parser("plugin", help=summary, description=summary)
    actions = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    summary = "write mmcore-NAME/, a small working plugin with its tests"
    parser = actions.add_parser("new", help=summary, description=summary)
    parser.set_defaults(run=_new)
    parser.add_argument("name", metavar="NAME", help="the family's name, such as heron")

    summary = "show that a plugin keeps the contract on a checkpoint"
    parser = actions.add_parser("check", help=summary, description=summary, allow_abbrev=False)
    parser.set_defaults(run=_check)
    parser.add_argument("named_model", nargs="?", metavar="MODEL", help="the same as --model")
    parser.add_argument("--checks", metavar="NAME,...", help="run only these, such as rows,profile")
    add_flags(parser, "engine", EngineArgs)

    summary = "show the installed plugins, and why any failed to load"
    actions.add_parser("list", help=summary, description=summary).set_defaults(run=_list)


def _new(options: argparse.Namespace) -> None:
    from mmcore.scaffold import Names, write_plugin

    names = Names.of(options.name)
    write_plugin(names, Path(names.distribution))
    print(
        f"Wrote {names.distribution}/. Next:\n"
        f"  pip install -e ./{names.distribution} pytest\n"
        f"  pytest {names.distribution}\n"
        f"  python -m {names.package}.tiny tiny-{names.family}\n"
        f"  mmcore serve tiny-{names.family}"
    )


def _check(options: argparse.Namespace) -> int:
    from mmcore.testing.supervisor import run_checks

    models = {options.named_model, getattr(options, "model", None)} - {None}
    if len(models) != 1:
        raise StartupError("Name one checkpoint to check: a folder or a Hugging Face repository.")
    [options.model] = models
    names = None if options.checks is None else options.checks.replace(" ", "").split(",")
    totals: Counter[str] = Counter()
    for verdict in run_checks(read_flags(options, EngineArgs), names):
        print(verdict, flush=True)
        totals[verdict.status] += 1
    print(", ".join(f"{totals[status]} {status}" for status in ("passed", "failed", "skipped")))
    return 1 if totals["failed"] else 0


def _list(options: argparse.Namespace) -> None:
    from mmcore.family.discovery import discover

    table = [("PLUGIN", "PACKAGE", "VERSION", "API", "FAMILIES")]
    for plugin in discover():
        families = ", ".join(plugin.families)
        if plugin.failure:
            families = f"failed to load: {' '.join(plugin.failure.split())}"
        table.append(
            (plugin.name, plugin.distribution, plugin.version, str(plugin.api_version), families)
        )
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
