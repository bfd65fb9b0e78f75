"""A model on an OpenAI-compatible server."""

from __future__ import annotations

import json
import re
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import httpx

from mmcore.chat.attachments import for_a_server
from mmcore.chat.conversation import ChatError, Delta, Message

_CONNECT_SECONDS = 10
_COUNTS = ("frames", "frames_wanted")
_THIS_MACHINE = ("localhost", "127.0.0.1", "::1")
_SKIP_SPECIAL = "skip_special_tokens"  # vLLM's field, which a strict server refuses by name


class RemoteModel:
    def __init__(
        self, url: str, key: str | None, model: str | None, sampling: Mapping[str, Any]
    ) -> None:
        root = re.sub(r"(/v1(/chat/completions)?)?/*$", "", url.strip(), count=1)
        self._url = f"{root}/v1" if "://" in root else f"http://{root}/v1"
        if key and not re.fullmatch(r"[ -~]+", key.strip()):
            raise ChatError("The API key has characters that a header cannot hold. Copy it again.")
        with self._explaining_failure():
            self._http = httpx.Client(
                base_url=self._url,
                headers={"Authorization": f"Bearer {key.strip()}"} if key else None,
                timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),
                trust_env=httpx.URL(self._url).host not in _THIS_MACHINE,  # no proxy for those
            )
            self._fields = {"model": model or self._first_model(), "stream": True, **sampling}
        self._optional = {} if _SKIP_SPECIAL in sampling else {_SKIP_SPECIAL: False}

    def stream(self, messages: list[Message]) -> Generator[Delta, None, None]:
        body = json.dumps({**self._optional, **self._fields, "messages": [*map(_sent, messages)]})
        headers, finished = {"Content-Type": "application/json"}, False
        with (
            self._explaining_failure(),
            self._http.stream("POST", "chat/completions", content=body, headers=headers) as reply,
        ):
            if self._optional and reply.is_client_error and _SKIP_SPECIAL.encode() in reply.read():
                self._optional = {}
                yield from self.stream(messages)
                return
            self._check(reply)
            for event in _events(reply):
                if event.get("error"):
                    raise ChatError(_message(event))
                if videos := event.get("videos"):
                    yield Delta("", None, "", [{n: int(v[n]) for n in _COUNTS} for v in videos])
                for choice in event["choices"]:
                    finished = finished or bool(choice.get("finish_reason"))
                    new = choice["delta"]
                    thought = new.get("reasoning") or new.get("reasoning_content") or ""
                    yield Delta(new.get("content") or "", choice.get("finish_reason"), thought)
        if not finished:
            raise ChatError(f"{self._url} ended the answer before it was complete.")

    def close(self) -> None:
        self._http.close()

    def _first_model(self) -> str:
        reply = self._http.get("models", timeout=_CONNECT_SECONDS)
        self._check(reply)
        return str(reply.json()["data"][0]["id"])

    def _check(self, reply: httpx.Response) -> None:
        if reply.status_code == 401:
            raise ChatError(
                f"{self._url} needs its API key. Give --api-key, or set MMCORE_API_KEY."
            )
        if not reply.is_success:
            try:
                why = _message(json.loads(reply.read()))
            except (ValueError, LookupError, TypeError, AttributeError):
                why = f"{reply.reason_phrase}. Check --url."
            raise ChatError(f"{self._url} answered {reply.status_code}: {why}")

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except ChatError:
            raise
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise ChatError(
                f"The connection to {self._url} failed: {str(error) or type(error).__name__}. "
                f"Check --url, and that the server is running."
            ) from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise ChatError(f"{self._url} does not speak OpenAI's API. Check --url.") from None


def _sent(message: Message) -> Message:
    content = message["content"]
    return (
        message
        if isinstance(content, str)
        else message | {"content": [*map(for_a_server, content)]}
    )


def _events(reply: httpx.Response) -> Iterator[Any]:
    """Not httpx's `iter_lines`, which also splits at characters such as U+2028 inside JSON."""
    rest = b""
    for chunk in reply.iter_bytes():
        *lines, rest = (rest + chunk).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                yield json.loads(data)


def _message(content: Any) -> str:
    error = content.get("error", content)
    return error if isinstance(error, str) else str(error["message"])
