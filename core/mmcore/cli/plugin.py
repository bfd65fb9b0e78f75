"""mmcore plugin"""

from __future__ import annotations

import argparse
from typing import Any


def add_command(commands: Any) -> None:
    summary = "start, check and list model plugins"
    parser = commands.add_parser("plugin", help=summary, description=summary)
    actions = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    summary = "show the installed plugins, and why any failed to load"
    actions.add_parser("list", help=summary, description=summary).set_defaults(run=_list)


def _list(options: argparse.Namespace) -> None:
    from mmcore.family import discover

    plugins, failures = discover()
    for name, hooks in sorted(plugins.items()):
        print(f"{name}: {', '.join(hooks.mmcore_families() or [name])}")
    for name, why in failures.items():
        print(f"{name} failed to load: {why}")
