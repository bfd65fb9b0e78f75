"""Turns a URL into bytes: data URLs, files under one folder, and guarded downloads."""

from __future__ import annotations

import asyncio
import base64
import binascii
import ipaddress
import socket
import ssl
import string
import zlib
from collections.abc import Iterator, Mapping
from contextlib import aclosing, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote, unquote_to_bytes, urlsplit

from mmcore.args import EngineArgs
from mmcore.background import in_background
from mmcore.errors import InvalidRequest, Overloaded
from mmcore.inputs.budget import Abandoned, Budget, Reservations
from mmcore.inputs.download_loop import run_downloads, server_loop
from mmcore.inputs.formats import format_of
from mmcore.inputs.on_disk import PART_BYTES, FileOnDisk, Spool
from mmcore.version import __version__

if TYPE_CHECKING:
    import httpx

_MOST_REDIRECTS = 10
_VIDEO_TIMEOUTS = 3  # a video may take so many times as long as an image
_PARALLEL_DOWNLOADS = 8  # for one request
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_URL_SAFE_BASE64 = bytes.maketrans(b"-_", b"+/")
_BASE64_TEXT = f"{string.ascii_letters}{string.digits}+/-_=\r\n".encode()


class _Refused(Exception):
    """Completes the sentence "Image N ..." or "The file ..."."""


@contextmanager
def _refusing(name: str) -> Iterator[None]:
    try:
        yield
    except _Refused as refusal:
        code = "invalid_video_url" if name.startswith("Video") else "invalid_image_url"
        raise InvalidRequest(f"{name} {refusal}.", "messages", code) from None


class MediaLoader:
    """Its methods block. The server calls them from a thread, and its loop does the downloads."""

    def __init__(self, args: EngineArgs) -> None:
        self._listed_hosts = {
            host.lower().strip("[]") for host in args.allowed_media_domains or "*"
        }
        self._seconds, self._largest = args.media_fetch_timeout, args.max_media_bytes
        self._too_large = f"is larger than {self._largest:,} bytes; see --max-media-bytes"
        self._fetched = Budget(max(1 << 30, 4 * self._largest))
        folder = args.allowed_local_media_path
        self._folder = Path(folder).expanduser().resolve() if folder else None

    def load_images(self, urls: Mapping[int, str], reservations: Reservations) -> dict[int, bytes]:
        """Takes and returns them by the images' numbers."""
        files = self._load({f"Image {number}": url for number, url in urls.items()}, reservations)
        return dict(zip(urls, files, strict=True))

    def load_file(self, data: str, name: str, reservations: Reservations) -> bytes:
        """A `file` part's data is a URL or bare base64, which has no colon."""
        url = data if ":" in data[:64] else f"data:;base64,{data}"
        return self._load({name: url}, reservations)[0]

    def load_frames(self, urls: Mapping[str, str], reservations: Reservations) -> list[bytes]:
        """`urls` has each under the name that a refusal gives it."""
        return self._load(urls, reservations, _VIDEO_TIMEOUTS)

    def load_video(self, url: str, name: str, reservations: Reservations) -> bytes | FileOnDisk:
        [spool] = self._gather({name: url}, reservations, _VIDEO_TIMEOUTS, to_disk=True)
        return spool.finish()

    def _load(
        self, urls: Mapping[str, str], reservations: Reservations, timeouts: int = 1
    ) -> list[bytes]:
        return [spool.joined() for spool in self._gather(urls, reservations, timeouts)]

    def _gather(
        self,
        urls: Mapping[str, str],
        reservations: Reservations,
        timeouts: int,
        *,
        to_disk: bool = False,
    ) -> list[Spool]:
        spools = {name: Spool(to_disk=to_disk) for name in urls}
        remote: dict[str, tuple[str, Spool]] = {}
        for name, given in urls.items():
            url = given.strip()
            scheme = url[:8].partition(":")[0].lower()
            with _refusing(name):
                if scheme == "data":
                    spools[name].add(_decode_data_url(url))
                elif scheme == "file":
                    self._read_file(url, spools[name], reservations)
                elif scheme in ("http", "https"):
                    remote[name] = url, spools[name]
                else:
                    raise _Refused("must be given as a data:, http:, https: or file: URL")
        if remote:
            with suppress(OSError):  # the download will say why
                _tls()  # the first call is slow, and would hold the loop up
            downloads = self._download_all(remote, reservations, timeouts * self._seconds)
            run_downloads(downloads, reservations)
        return [*spools.values()]

    def _read_file(self, url: str, spool: Spool, reservations: Reservations) -> None:
        if self._folder is None:
            raise _Refused("is a local file, which needs --allowed-local-media-path")
        try:
            path = Path(unquote(urlsplit(url).path)).resolve()
            if not path.is_relative_to(self._folder):
                raise _Refused("is outside the folder that --allowed-local-media-path names")
            if not path.is_file():
                raise _Refused("names a file that does not exist")
            self._count(path.stat().st_size, 0, reservations)
            with path.open("rb") as file:
                while part := file.read(PART_BYTES):
                    reservations.check()
                    spool.add(part)
                    if spool.is_full:
                        spool.flush()
        except Overloaded:
            raise
        except (OSError, ValueError, RuntimeError) as error:
            raise _Refused(f"cannot be read: {error}") from None

    def _count(self, more: int, so_far: int, reservations: Reservations) -> None:
        if so_far + more > self._largest:
            raise _Refused(self._too_large)
        reservations.reserve_or_refuse(self._fetched, more, "Too many files are being held.")

    async def _download_all(
        self, urls: Mapping[str, tuple[str, Spool]], reservations: Reservations, seconds: float
    ) -> None:
        """The first refusal is raised at once, and cancels the other downloads."""
        slots = asyncio.Semaphore(_PARALLEL_DOWNLOADS)

        async def download(name: str) -> None:
            async with slots:
                with _refusing(name):
                    await self._download_in_time(*urls[name], reservations, seconds)

        tasks = [asyncio.create_task(download(name)) for name in urls]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _download_in_time(
        self, url: str, spool: Spool, reservations: Reservations, seconds: float
    ) -> None:
        import httpx

        try:
            await asyncio.wait_for(self._download(url, spool, reservations), seconds)
        except asyncio.TimeoutError:
            raise _Refused(f"did not download within {seconds:g} s") from None
        except (Overloaded, Abandoned, _Refused):
            raise
        except Exception as error:  # a strange URL raises many kinds, in httpx and below it
            cause = error if isinstance(error, httpx.HTTPError | OSError) else f"bad URL ({error})"
            raise _Refused(f"could not be fetched: {str(cause) or type(error).__name__}") from None

    async def _download(self, address: str, spool: Spool, reservations: Reservations) -> None:
        import httpx

        url = httpx.URL(address)
        for _ in range(_MOST_REDIRECTS + 1):
            # A client for each hop keeps one host's connection and cookies from another's.
            async with (
                httpx.AsyncClient(verify=_tls(), trust_env=False, timeout=None) as client,
                aclosing(await self._get(client, url)) as reply,
            ):
                if not reply.has_redirect_location:
                    return await self._read_body(reply, spool, reservations)
                url = url.join(reply.headers["location"])
            if url.scheme not in ("http", "https"):
                raise _Refused("redirects to a URL that is not http: or https:")
        raise _Refused(f"could not be fetched: more than {_MOST_REDIRECTS} redirects")

    async def _get(self, client: httpx.AsyncClient, url: httpx.URL) -> httpx.Response:
        """Connects to an address that was checked, so that a second look-up cannot differ."""
        import httpx

        host = url.raw_host.decode()
        headers = {
            "Host": url.netloc.decode(),
            "User-Agent": f"mmcore/{__version__}",
            "Accept-Encoding": "identity",
        }

        async def get(address: str) -> httpx.Response:
            target, tls_name = url.copy_with(host=address), {"sni_hostname": host}
            request = client.build_request("GET", target, headers=headers, extensions=tls_name)
            return await client.send(request, stream=True)

        *others, last = await self._permitted_addresses(host)
        for address in others:
            with suppress(httpx.ConnectError):
                return await get(address)
        return await get(last)

    async def _read_body(
        self, reply: httpx.Response, spool: Spool, reservations: Reservations
    ) -> None:
        if not reply.is_success:
            raise _Refused(f"could not be fetched: its server answered {reply.status_code}")
        if int(reply.headers.get("content-length", 0)) > self._largest:
            raise _Refused(self._too_large)
        is_packed = reply.headers.get("content-encoding", "").lower() == "gzip"  # though not asked
        body = Spool(to_disk=False) if is_packed else spool
        async for part in reply.aiter_raw():
            self._count(len(part), body.size, reservations)
            body.add(part)
            if body.is_full:
                await asyncio.to_thread(body.flush)
        if is_packed:
            unpack = zlib.decompressobj(31).decompress
            spool.add(await asyncio.to_thread(lambda: unpack(body.joined(), self._largest + 1)))
            self._count(spool.size, 0, reservations)

    async def _permitted_addresses(self, host: str) -> list[str]:
        listed = host.lower() in self._listed_hosts
        remedy = "Send it as a data URL, or list that host in --allowed-media-domains"
        if not listed and "*" not in self._listed_hosts:
            raise _Refused(f"is on {host}, which is not allowed. {remedy}")
        # A look-up cannot be cancelled. In the loop's pool, a few that hang would block all others.
        look_up = partial(socket.getaddrinfo, host, None, type=socket.SOCK_STREAM)
        found = await asyncio.wrap_future(in_background(look_up))
        addresses = [str(entry[4][0]) for entry in found]
        if not listed and not all(map(is_public, addresses)):
            raise _Refused(f"is on {host}, a private address. {remedy}")
        return sorted(addresses, key=lambda address: ":" in address)  # IPv4 first


@cache
def _tls() -> ssl.SSLContext:
    import httpx

    return httpx.create_ssl_context()


def is_public(address: str) -> bool:
    parsed = ipaddress.ip_address(address)
    if isinstance(parsed, ipaddress.IPv6Address):  # some of these only wrap an IPv4 address
        if parsed in _NAT64:
            parsed = ipaddress.IPv4Address(int(parsed) % 2**32)
        elif parsed.is_site_local:
            return False
        else:
            parsed = parsed.ipv4_mapped or parsed.sixtofour or parsed
    return parsed.is_global and not (parsed.is_multicast or parsed.is_reserved)


def _decode_data_url(url: str) -> bytes:
    header, comma, payload = url.partition(",")
    if payload[:5].lower() == "data:" and "," in payload[:200]:  # prefixed twice, a common slip
        header, comma, payload = payload.partition(",")
    if not comma:
        raise _Refused("is a data URL with no comma; write data:image/jpeg;base64,<data>")
    is_base64 = "base64" in header.lower().replace(" ", "").split(";")
    if is_base64 and server_loop.get():  # `LLM` may not depend on pybase64
        import pybase64

        with suppress(ValueError):  # it is far faster, but takes only the standard spelling
            return pybase64.b64decode(payload, validate=True)
    try:
        data = unquote_to_bytes(payload) if "%" in payload else payload.encode()
        if not is_base64:
            return data
        return _decode_loosely(data)
    except (binascii.Error, UnicodeError) as error:
        raise _Refused(f"is not valid base64: {error}") from None


def _decode_loosely(text: bytes) -> bytes:
    """Stray characters, such as quotes, are skipped if that leaves a file."""
    data, stray = b"", text.translate(None, _BASE64_TEXT)
    try:
        data = base64.b64decode(text.translate(_URL_SAFE_BASE64) + b"==")  # padding may be missing
    except binascii.Error:
        if not stray:
            raise
    if stray and not format_of(data):
        raise _Refused(
            f"is not base64: it holds {stray.decode(errors='replace')[0]!r}. Put the file's bytes, "
            f"in base64, after the data URL's comma"
        )
    return data
