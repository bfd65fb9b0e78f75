"""Finds what the plugin docs leave out of the public surface.

A mention does not count. A name needs an entry: a heading, or the first cell of a table's row,
that starts a code span with it and is followed by some text. A member's entry is under its class's
heading, or is written `Class.member`. A callable's entry lists its parameters.
"""

import dataclasses
import inspect
import re
from dataclasses import dataclass

from compatibility import surface


@dataclass(frozen=True)
class Entry:
    name: str
    parameters: frozenset
    section: tuple  # the names in the heading that a row is under


def entries(page):
    page = re.sub(r"^```.*?^```", "", page, flags=re.DOTALL | re.MULTILINE)
    for section in re.split(r"^#+ ", page, flags=re.MULTILINE)[1:]:
        heading, _, body = section.partition("\n")
        headed = list(_entries_in(heading, ())) if body.strip() else []
        yield from headed
        for first, text in re.findall(r"^\|(.*?)\|(.*)$", body, re.MULTILINE):
            if re.search(r"\w", text):
                yield from _entries_in(first, tuple(entry.name for entry in headed))


def _entries_in(text, section):
    for code in re.findall(r"`([^`]+)`", text):
        if match := re.fullmatch(r"([\w.]+)(?:\((.*)\)|\[\w+\])?", code):
            parameters = re.findall(r"(?:^|, )\**(\w+)", match[2] or "")
            yield Entry(match[1], frozenset(parameters), section)


def missing(pages, names):
    """`names` maps each public name to its class, function or other value."""
    found = [entry for page in pages for entry in entries(page)]
    for name, value in names.items():
        own = [entry for entry in found if entry.name == name]
        yield from _missing_from(
            own, name, _constructor(value) if inspect.isclass(value) else value
        )
        if inspect.isclass(value):
            for member in surface.members(value):
                yield from _missing_member(found, name, value, member)


def _missing_member(found, name, kind, member):
    owners = {name, *(base.__name__ for base in kind.__mro__ if hasattr(base, member))}
    own = [
        entry
        for entry in found
        for owner in owners
        if entry.name == f"{owner}.{member}" or (entry.name == member and owner in entry.section)
    ]
    return _missing_from(own, f"{name}.{member}", getattr(kind, member, None))


def _constructor(kind):
    """A dataclass's parameters are documented as its members."""
    ours = getattr(kind.__init__, "__module__", "").startswith("mmcore")
    return kind.__init__ if ours and not dataclasses.is_dataclass(kind) else None


def _missing_from(own, path, value):
    if not own:
        return [path]
    wanted = (
        inspect.signature(value).parameters if inspect.isroutine(value) and callable(value) else ()
    )
    listed = {"self"}.union(*(entry.parameters for entry in own))
    return [f"{path}({name})" for name in wanted if name not in listed]
