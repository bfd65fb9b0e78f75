"""Turns an image URL into bytes: data URLs, files under one folder, and guarded downloads."""

from __future__ import annotations

import asyncio
import base64
import binascii
import ipaddress
import socket
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote, unquote_to_bytes, urlsplit

from mmcore.args import EngineArgs
from mmcore.errors import InvalidRequest
from mmcore.version import __version__

if TYPE_CHECKING:
    import httpx

_TIMEOUT_SECONDS = 10.0
_LARGEST_FILE = 128 << 20
_MOST_REDIRECTS = 5
_URL_SAFE_BASE64 = bytes.maketrans(b"-_", b"+/")


class _Refused(Exception):
    """Completes the sentence "Image N ..."."""


class MediaLoader:
    def __init__(self, args: EngineArgs) -> None:
        self._trusted_hosts = {host.lower() for host in args.allowed_media_domains or ()}
        folder = args.allowed_local_media_path
        self._folder = Path(folder).expanduser().resolve() if folder else None

    def load(self, url: str, number: int) -> bytes:
        """Blocks, so call it in a thread that runs no event loop."""
        url = url.strip()
        scheme = url[:8].partition(":")[0].lower()
        try:
            if scheme == "data":
                return _decode_data_url(url)
            if scheme == "file":
                return self._read_file(url)
            if scheme in ("http", "https"):
                return asyncio.run(self._download_in_time(url))
            raise _Refused("must be given as a data:, http:, https: or file: URL")
        except _Refused as refusal:
            raise InvalidRequest(f"Image {number} {refusal}.", "messages") from None

    def _read_file(self, url: str) -> bytes:
        if self._folder is None:
            raise _Refused("is a local file, which needs --allowed-local-media-path")
        try:
            path = Path(unquote(urlsplit(url).path)).resolve()
            if not path.is_relative_to(self._folder):
                raise _Refused("is outside the folder that --allowed-local-media-path names")
            if not path.is_file() or path.stat().st_size > _LARGEST_FILE:
                raise _Refused(f"is not a file of at most {_LARGEST_FILE >> 20} MiB")
            return path.read_bytes()
        except (OSError, ValueError, RuntimeError) as error:
            raise _Refused(f"cannot be read: {error}") from None

    async def _download_in_time(self, url: str) -> bytes:
        import httpx

        try:
            async with httpx.AsyncClient(trust_env=False, timeout=None) as client:
                return await asyncio.wait_for(
                    self._download(client, httpx.URL(url)), _TIMEOUT_SECONDS
                )
        except asyncio.TimeoutError:
            raise _Refused(f"did not download within {_TIMEOUT_SECONDS:g} s") from None
        except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError) as error:
            raise _Refused(f"could not be fetched: {error or type(error).__name__}") from None

    async def _download(self, client: httpx.AsyncClient, url: httpx.URL) -> bytes:
        for _ in range(_MOST_REDIRECTS + 1):
            # Connect to the address that was checked, so that a second look-up cannot differ.
            target = url.copy_with(host=await self._permitted_address(url.host))
            headers = {
                "Host": url.netloc.decode(),
                "User-Agent": f"mmcore/{__version__}",
                "Accept-Encoding": "identity",
            }
            name = {"sni_hostname": url.host}
            async with client.stream("GET", target, headers=headers, extensions=name) as response:
                if response.has_redirect_location:
                    url = url.join(response.headers["location"])
                    continue
                if not response.is_success:
                    raise _Refused(
                        f"could not be fetched: its server answered {response.status_code}"
                    )
                body = bytearray()
                async for part in response.aiter_raw():
                    body += part
                    if len(body) > _LARGEST_FILE:
                        raise _Refused(f"is larger than {_LARGEST_FILE >> 20} MiB")
                return bytes(body)
        raise _Refused(f"could not be fetched: more than {_MOST_REDIRECTS} redirects")

    async def _permitted_address(self, host: str) -> str:
        found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
        addresses = [str(entry[4][0]) for entry in found]
        if host.lower() not in self._trusted_hosts and not all(map(_is_public, addresses)):
            raise _Refused(
                f"is on {host}, a private address. Send it as a data URL, or list that host in "
                f"--allowed-media-domains"
            )
        return min(addresses, key=lambda address: ":" in address)  # IPv4 first


def _is_public(address: str) -> bool:
    parsed = ipaddress.ip_address(address)
    parsed = getattr(parsed, "ipv4_mapped", None) or parsed
    return parsed.is_global and not parsed.is_multicast


def _decode_data_url(url: str) -> bytes:
    header, comma, payload = url.partition(",")
    if not comma:
        raise _Refused("is a data URL with no comma; write data:image/jpeg;base64,<data>")
    try:
        data = unquote_to_bytes(payload) if "%" in payload else payload.encode()
        if "base64" not in header.lower().replace(" ", "").split(";"):
            return data
        return base64.b64decode(data.translate(_URL_SAFE_BASE64) + b"==")  # padding may be missing
    except (binascii.Error, UnicodeError) as error:
        raise _Refused(f"is not valid base64: {error}") from None
