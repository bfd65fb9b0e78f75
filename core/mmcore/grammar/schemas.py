"""Makes a JSON Schema ready for llguidance, so that whatever it lets through is valid.

llguidance refuses the keywords that it cannot enforce. This deals with those that it enforces
loosely, and with harmless ones that it would refuse.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from mmcore.errors import InvalidRequest

Schema = dict[str, Any]

_LONGEST_SOURCE = 1 << 20  # characters

_LARGEST_EXACT = 2**53 - 1  # llguidance holds numbers as doubles
_SCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMA_KEYWORDS = ("items", "prefixItems", "additionalItems", "additionalProperties")
_COMBINERS = ("allOf", "anyOf", "oneOf")
_OBJECT_RULES = {"properties", "patternProperties", "additionalProperties", "required"}
_FORMATS_OF_ANY_STRING = ("password", "binary", "path")
# llguidance's own formats take the year 0, 29 February of every year, and leap seconds.
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURS = "(0[48]|[2468][048]|[13579][26])"  # the multiples of four from 04 to 96
_DATE = f"({_YEAR}-((0[13-9]|1[0-2])-..|02-([01].|2[0-8]))|(..{_FOURS}|{_FOURS}00)-02-29)"
_TIME = "..:..:[0-5]"
_STRICTER_FORMATS = {"date": f"^{_DATE}", "time": f"^{_TIME}", "date-time": f"^{_DATE}T{_TIME}"}
# In a schema's JSON text: a control character, or a pattern's way to write one.
_CONTROL_CHARACTER = re.compile(r"\\u00|\\\\[xuUav]|\x7f")


def copy_json(value: Any, name: str) -> Any:
    """A copy of a JSON value, which may be given as text."""
    try:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        if len(text) <= _LONGEST_SOURCE:
            copy = json.loads(text)
            json.dumps(copy, ensure_ascii=False, allow_nan=False).encode()
            return copy
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"{name} is not valid JSON: {error!s:.200}.", name) from None
    raise InvalidRequest(f"{name} has over {_LONGEST_SOURCE:,} characters. Shorten it.", name)


def prepare_schema(source: Any, name: str, *, compact: bool = False) -> Schema:
    schema = copy_json(source, name)
    schema = {} if schema is True else schema
    if not isinstance(schema, dict):
        raise InvalidRequest(f"{name} needs a JSON Schema that is an object.", name)
    nodes = list(_subschemas(schema))
    may_close = not any(map(_merges_object_rules, nodes))
    for node in nodes:
        _drop_harmless(node)
        _keep_numbers_exact(node, name)
        _check_property_count(node, name)
        if may_close:
            _forbid_extra_keys(node)
    for node in nodes:
        stricter = _STRICTER_FORMATS.get(str(node.get("format")))
        if stricter and isinstance(node.setdefault("allOf", []), list):
            node["allOf"].append({"pattern": stricter})
    space = "" if compact else " ?"
    schema["x-guidance"] = {  # replaces the request's own, which could switch checks off
        "whitespace_flexible": False,
        "item_separator": f",{space}",
        "key_separator": f":{space}",
        **_escape_options(schema, nodes),
    }
    return schema


def _escape_options(schema: Schema, nodes: list[Schema]) -> dict[str, Any]:
    """With \\u escapes, an extra key could be a declared one, and replace its value.

    Without them, llguidance leaves a control character out of a constant.
    """
    if not any(map(_takes_extra_keys, nodes)):
        return {"json_allow_general_unicode_escapes": True}
    if _CONTROL_CHARACTER.search(json.dumps(schema, ensure_ascii=False)):
        return {}
    return {"json_allowed_escapes": 'nrbtf\\"'}


def _subschemas(schema: Schema) -> Iterator[Schema]:
    stack: list[Any] = [schema]
    seen = set()
    while stack:
        node = stack.pop()
        if id(node) in seen:
            continue
        seen.add(id(node))
        if isinstance(node, list):
            stack += node
        elif isinstance(node, dict):
            yield node
            stack.append(_resolve_ref(schema, node.get("$ref")))
            stack += [node.get(key) for key in (*_SCHEMA_KEYWORDS, *_COMBINERS)]
            for named in map(node.get, _SCHEMA_MAP_KEYWORDS):
                stack += named.values() if isinstance(named, dict) else ()


def _resolve_ref(schema: Schema, reference: Any) -> Any:
    """Definitions may be kept anywhere, as under OpenAPI's `components`."""
    if not (isinstance(reference, str) and reference.startswith("#/")):
        return None
    found: Any = schema
    for step in unquote(reference).split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        found = found.get(key) if isinstance(found, dict) else None
    return found


def _merges_object_rules(node: Schema) -> bool:
    """Whether one object might be held against several sets of properties."""
    joins = sum(key in node for key in (*_COMBINERS, "$ref"))
    several = isinstance(node.get("allOf"), list) and len(node["allOf"]) > 1
    return (
        several
        or "oneOf" in node
        or joins + bool(node.keys() & {*_OBJECT_RULES, "minProperties"}) > 1
    )


def _forbid_extra_keys(node: Schema) -> None:
    """Otherwise a small model invents keys until it runs out of tokens."""
    properties, required = node.get("properties"), node.get("required", [])
    if not (properties and isinstance(properties, dict) and isinstance(required, list)):
        return
    declared = all(isinstance(key, str) and key in properties for key in required)
    if declared and "patternProperties" not in node and "minProperties" not in node:
        node.setdefault("additionalProperties", False)


def _takes_extra_keys(node: Schema) -> bool:
    names_keys = node.get("properties") or node.get("required")
    is_open = node.get("additionalProperties") is not False
    return bool(node.get("patternProperties") or (names_keys and is_open))


def _drop_harmless(node: Schema) -> None:
    if node.get("uniqueItems") is False:
        del node["uniqueItems"]
    if node.get("format") in _FORMATS_OF_ANY_STRING:
        del node["format"]
    if node.get("propertyNames") in (True, {}, {"type": "string"}):
        del node["propertyNames"]


def _keep_numbers_exact(node: Schema, name: str) -> None:
    for sign, keys in ((1, ("maximum", "exclusiveMaximum")), (-1, ("minimum", "exclusiveMinimum"))):
        for key in keys:
            if isinstance(node.get(key), int | float) and sign * node[key] > _LARGEST_EXACT:
                node[key] = sign * _LARGEST_EXACT
    numeric = ("const", "enum", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
    stack = [node.get(key) for key in numeric]
    while stack:
        value = stack.pop()
        if isinstance(value, list | dict):
            stack += value.values() if isinstance(value, dict) else value
        elif isinstance(value, int | float) and abs(value) > _LARGEST_EXACT:
            raise InvalidRequest(
                f"{name} asks for a number beyond {_LARGEST_EXACT}, which cannot be kept exact. "
                f"Ask for a string instead.",
                name,
            )


def _check_property_count(node: Schema, name: str) -> None:
    """A grammar cannot keep a key from being repeated, and a repeated key counts once."""
    least, required = node.get("minProperties"), node.get("required")
    certain = max(1, len(required) if isinstance(required, list) else 0)
    if isinstance(least, int | float) and least > certain:
        raise InvalidRequest(
            f"{name} has minProperties {least}, which cannot be enforced. List the keys under "
            f"required instead.",
            name,
        )
