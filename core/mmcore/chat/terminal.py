"""Reads prompts and shows answers. Only answers go to standard output."""

from __future__ import annotations

import fcntl
import math
import os
import re
import shlex
import sys
import termios
from contextlib import closing, suppress
from typing import TextIO

from mmcore.chat.conversation import ChatError, Conversation, Model, printable

_HELP = (
    "/image FILE attaches an image or a PDF, and /video FILE [fps=X] [num_frames=N] a video. "
    "/clear starts again, and /exit or Ctrl-D ends."
)
_LAST_RATE = re.compile(r"(.*\S)\s+(?:--)?(fps|num[_-]frames)(?:=|\s+)(\S+)")


def read_prompt(words: list[str]) -> str:
    if "-" not in words:
        if _is_piped_to():
            _note("Standard input is not read. Add - to the prompt where it belongs.")
        return " ".join(words)
    piped = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape").strip()
    if not piped:
        raise ChatError("Standard input is empty. Pipe the prompt in, or leave - out.")
    at = words.index("-")
    return "\n\n".join(filter(None, [" ".join(words[:at]), piped, " ".join(words[at + 1 :])]))


def answer_once(model: Model, conversation: Conversation, prompt: str) -> int:
    """Returns the exit status. Thoughts go to standard error, so a pipe gets only the answer."""
    shown, is_thinking, reason = False, False, None
    try:
        with closing(conversation.ask(model, prompt)) as deltas:
            for delta in deltas:
                for note in conversation.newly_thinned(delta):
                    _note(note)
                text, finish_reason, thought, _ = delta
                _write(sys.stderr, thought)
                if (is_thinking := is_thinking or bool(thought)) and (text or finish_reason):
                    _write(sys.stderr, "\n\n")
                    is_thinking = False
                text, reason = text if shown else text.lstrip(), reason or finish_reason
                shown = shown or bool(text)
                _write(sys.stdout, text)
    except ChatError as error:
        _write(sys.stdout, "\n" * shown)
        _note(f"mmcore: {error}")
        return 1
    _write(sys.stdout, "\n")
    if reason == "length":
        _note("The answer was cut by --max-tokens or the end of the context.")
    return 0


def converse(model: Model, conversation: Conversation) -> int:
    """Each line is a turn. Returns the exit status, which is 1 if a piped turn failed."""
    at_terminal, status = sys.stdin.isatty(), 0
    if at_terminal:
        with suppress(ImportError):
            import readline  # noqa: F401  # gives input() editing and history
        _note(f"{_HELP} Ctrl-C stops an answer.")
    while (line := _next_line(at_terminal)) not in (None, "/exit", "/quit", "/bye"):
        if not line:
            continue
        try:
            if not _handle_commands(line, conversation):
                had_files = bool(conversation.attached)
                failed = answer_once(model, conversation, line)
                status |= failed
                if failed and had_files:
                    _note("That turn is forgotten, and its files with it.")
        except ChatError as error:
            _note(f"mmcore: {error}")
            status = 1
        except KeyboardInterrupt:
            _write(sys.stdout, "\n")
    return 0 if at_terminal else status


def _next_line(at_terminal: bool) -> str | None:
    try:
        if not at_terminal:
            line = sys.stdin.buffer.readline()
            return line.decode("utf-8-sig", "replace").strip() if line else None
        if sys.stdout.isatty():
            return input("> ").strip()
        _write(sys.stderr, "> ")
        return input().strip()
    except EOFError:
        _note("")
        return None
    except KeyboardInterrupt:
        if not at_terminal:
            raise
        _note("\n/exit or Ctrl-D ends the chat.")
        return ""


def _handle_commands(line: str, conversation: Conversation) -> bool:
    """False if the line is no command."""
    command, _, argument = line.partition(" ")
    if command in ("/image", "/video") and argument:
        names, rates = _without_rates(argument.strip())
        for name in _file_names(names):
            conversation.attach(name, as_video=command == "/video", rates=rates)
        _note(f"{len(conversation.attached)} file(s) will go with the next message.")
    elif line == "/clear":
        conversation.clear()
    elif re.fullmatch(r"/[a-z?]*", line):
        _note(_HELP)
    else:
        return False
    return True


def _without_rates(text: str) -> tuple[str, dict[str, float]]:
    """Takes `fps=2` and `num_frames=8` off the end, also where they are written as flags."""
    rates: dict[str, float] = {}
    while not os.path.exists(os.path.expanduser(text)) and (found := _LAST_RATE.fullmatch(text)):
        text, name, value = found[1], found[2].replace("-", "_"), found[3]
        try:
            rates[name] = float(value) if name == "fps" else int(value)
        except ValueError:
            rates[name] = 0
        if not 0 < rates[name] < math.inf:
            raise ChatError(f"{name} cannot be {value}. Write it as fps=0.5 or num_frames=16.")
    return text, rates


def _file_names(text: str) -> list[str]:
    """Takes typed names, and the quoted ones that a terminal writes for dropped files."""
    if not os.path.exists(os.path.expanduser(text)):
        with suppress(ValueError):
            return shlex.split(text)
    return [text]


def _is_piped_to() -> bool:
    """Whether bytes are waiting. It reads none, since a shell loop may need them."""
    try:
        return not os.isatty(0) and any(fcntl.ioctl(0, termios.FIONREAD, bytes(4)))
    except OSError:
        return False


def _note(text: str) -> None:
    _write(sys.stderr, f"{text}\n")


def _write(stream: TextIO, text: str) -> None:
    stream.write(printable(text).encode(stream.encoding, "replace").decode(stream.encoding))
    stream.flush()
