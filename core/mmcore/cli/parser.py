"""A parser that takes flags in each of the ways that vLLM's users write them."""

from __future__ import annotations

import argparse
import json
import re
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any, NoReturn

from mmcore.compat.rules import suggestion

BOOLEAN_WORDS = {
    **dict.fromkeys(("true", "1", "yes", "on"), True),
    **dict.fromkeys(("false", "0", "no", "off"), False),
}
_MULTIPLES = {
    "": 1,
    **{letter: 1000**power for power, letter in enumerate("kmgt", 1)},
    **{letter: 1024**power for power, letter in enumerate("KMGT", 1)},
}
_FLAG = re.compile(r"(?P<name>--?[A-Za-z][\w-]*)(?:\.(?P<keys>[^=\s]+))?(?:=(?P<value>.*))?", re.S)


class FlagParser(argparse.ArgumentParser):
    """Takes underscores, abbreviations, `--switch=False` and `--flag.key value`."""

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        words = list(sys.argv[1:] if args is None else args)
        end = words.index("--") if "--" in words else len(words)
        respelled = self._command(words)._respelled(words[:end])
        return super().parse_args([*respelled, *words[end:]], namespace)

    def error(self, message: str) -> NoReturn:
        """Without the usage, which would bury the message under every flag."""
        self.exit(2, f"{self.prog}: error: {message}\n`{self.prog} --help` lists the flags.\n")

    def _command(self, words: Sequence[str]) -> FlagParser:
        """The parser of the subcommand that `words` start with."""
        for action in self._actions:
            commands = action.choices if isinstance(action, argparse._SubParsersAction) else {}
            if words and words[0] in commands:
                parser: FlagParser = commands[words[0]]
                return parser._command(words[1:])
        return self

    def _respelled(self, words: list[str]) -> Iterator[str]:
        """The words as plain argparse takes them."""
        actions = self._option_string_actions
        flags = dict(zip(with_dashes(list(actions)), actions, strict=True))
        objects: dict[str, dict[str, Any]] = {}
        while words:
            word = words.pop(0)
            match = _FLAG.fullmatch(word)
            if match and with_dashes([f"-{match['name']}"])[0] in flags:
                self.error(f"{match['name']} is not a flag. Did you mean -{match['name']}?")
            if not match or not (word.startswith("--") or match["name"] in flags):
                yield word
                continue
            try:
                flag = flags[full_name(with_dashes([match["name"]])[0], flags)]
            except LookupError as error:
                self.error(str(error))
            value = match["value"]
            if match["keys"]:
                if value is None and not words:
                    self.error(f"{word} needs a value.")
                value = words.pop(0) if value is None else value
                members = objects.setdefault(actions[flag].option_strings[0], {})
                _set_dotted(members, match["keys"], value)
            elif isinstance(actions[flag], argparse.BooleanOptionalAction):
                if value is None and words and words[0].lower() in ("true", "false"):
                    value = words.pop(0)
                yield self._switch(flag, value)
            else:
                yield flag if value is None or flag == "--help" else f"{flag}={value}"
        yield from (f"{flag}={json.dumps(members)}" for flag, members in objects.items())

    def _switch(self, flag: str, value: str | None) -> str:
        if value is not None and value.lower() not in BOOLEAN_WORDS:
            self.error(f"{flag} is true or false, not {value!r}.")
        if value is None or BOOLEAN_WORDS[value.lower()]:
            return flag
        on, off = [s for s in self._option_string_actions[flag].option_strings if s[1] == "-"][:2]
        return on if flag == off else off


def with_dashes(words: Sequence[str]) -> list[str]:
    """Spells the names of flags with dashes, and leaves their keys and values alone."""
    return [re.sub(r"^--[\w-]+", lambda name: name[0].replace("_", "-"), word) for word in words]


def full_name(written: str, names: Collection[str]) -> str:
    """The name that `written` is, or abbreviates. Raises LookupError with a message otherwise."""
    found = [written] if written in names else [n for n in names if n.startswith(written)]
    if len(found) == 1:
        return found[0]
    if found:
        raise LookupError(f"{written} is ambiguous. Write one of {', '.join(sorted(found))}.")
    short = [written[1:]] if written[1:] in names else []  # --tp for -tp
    raise LookupError(f"{written} is not a flag.{suggestion(written, short or names)}")


def set_member(members: dict[str, Any], keys: str, value: Any) -> None:
    """`keys` is a path with dots. A list is added to one that is already there."""
    *outer, last = keys.split(".")
    for key in outer:
        if not isinstance(members.get(key), dict):
            members[key] = {}
        members = members[key]
    both_lists = isinstance(value, list) and isinstance(members.get(last), list)
    members[last] = members[last] + value if both_lists else value


def _set_dotted(members: dict[str, Any], keys: str, text: str) -> None:
    value = text.split(",") if keys.endswith("+") else any_value(text)
    set_member(members, keys.removesuffix("+"), value)


def any_value(text: str) -> Any:
    """JSON, Python's True, False or None, a count such as 32k, or else the text itself."""
    with suppress(ValueError):
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    with suppress(argparse.ArgumentTypeError):
        return text if text == "auto" else count(text)
    return text


def count(text: str) -> int:
    """Such as 4096, 32k (32,000) or 32K (32,768)."""
    if text == "auto":
        return -1
    match = re.fullmatch(r"(-?\d+(?:\.\d+)?)([kmgtKMGT]?)", text)
    value = Decimal(match[1]) * _MULTIPLES[match[2]] if match else None
    if value is None or value % 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number such as 4096 or 32k")
    return int(value)


def mapping(text: str) -> Any:
    """JSON, or key=value pairs with commas between them."""
    try:
        if text.lstrip().startswith("{"):
            return json.loads(text)
        pairs = (pair.split("=", 1) for pair in text.split(","))
        return {key.strip(): json.loads(value) for key, value in pairs}
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is neither a JSON object nor like image=4"
        ) from None
