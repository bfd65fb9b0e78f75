"""Reads a request's tools, given as OpenAI's API takes them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mmcore.errors import InvalidRequest
from mmcore.grammar.schemas import copy_json

Tool = Mapping[str, Any]

_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)


@dataclass(frozen=True)
class ToolUse:
    """The calls that an answer may hold."""

    tools: Sequence[Tool]
    forced: bool
    several: bool


def read_tools(tools: Any) -> list[Tool]:
    """Checks each tool, and keeps only its name, description and parameters."""
    if not isinstance(tools, list | tuple | None):
        raise InvalidRequest("tools must be a list of functions.", "tools")
    read: dict[str, Tool] = {}
    for index, tool in enumerate(copy_json(tools, "tools") if tools else ()):
        function = _read_function(tool, f"tools[{index}]")
        if function["name"] in read:
            raise InvalidRequest(f"Two tools are named {function['name']}. Rename one.", "tools")
        read[function["name"]] = {"type": "function", "function": function}
    return list(read.values())


def _read_function(tool: Any, where: str) -> dict[str, Any]:
    function = tool.get("function") if isinstance(tool, dict) else None
    if not isinstance(function, dict) or tool.get("type", "function") != "function":
        raise InvalidRequest(
            f'{where} must be {{"type": "function", "function": {{"name": ...}}}}; no other kind '
            f"of tool is supported.",
            "tools",
        )
    name, description = function.get("name"), function.get("description") or ""
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise InvalidRequest(
            f"{where} needs a name of up to 128 letters, digits and _ - . : /", "tools"
        )
    if not isinstance(description, str):
        raise InvalidRequest(f"The description of {where} must be a string.", "tools")
    parameters = function.get("parameters") or {"type": "object", "properties": {}}
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise InvalidRequest(
            f'The parameters of {where} must be a JSON Schema of the type "object".', "tools"
        )
    return {"name": name, "description": description, "parameters": parameters}


def read_tool_choice(choice: Any, tools: Sequence[Tool], *, several: bool = True) -> ToolUse | None:
    """None if no call is to be made."""
    if choice == "none" or (choice == "auto" and not tools):
        return None
    if not tools:
        raise InvalidRequest("tool_choice asks for a call, but there are no tools.", "tool_choice")
    if choice in ("auto", "required"):
        return ToolUse(tools, choice == "required", several)
    function = choice.get("function") if isinstance(choice, Mapping) else None
    if not isinstance(function, Mapping):
        raise InvalidRequest(
            'tool_choice must be "none", "auto", "required" or '
            '{"type": "function", "function": {"name": ...}}.',
            "tool_choice",
        )
    name = function.get("name")
    if named := [tool for tool in tools if tool["function"]["name"] == name]:
        return ToolUse(named, forced=True, several=False)
    raise InvalidRequest(f"tool_choice names {name!r:.130}, which is not in tools.", "tool_choice")
