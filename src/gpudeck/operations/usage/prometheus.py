"""Sends instant queries to a Prometheus server."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp
import msgspec
from yarl import URL

from gpudeck.model.errors import Error, InputError, quoted

_TIMEOUT_SECONDS = 150


class Series(msgspec.Struct):
    metric: dict[str, str]
    value: tuple[float, float] = (0, 0)
    values: list[tuple[float, float]] = []
    """A range has these. Each pair is a time in seconds and a sample."""


class _Data(msgspec.Struct):
    result: list[Series] = []


class _Answer(msgspec.Struct):
    status: str
    data: _Data = msgspec.field(default_factory=_Data)
    error: str = ""


class Prometheus:
    def __init__(self, session: aiohttp.ClientSession, url: URL) -> None:
        self._session = session
        self._url = url
        self.name = str(url.with_user(None).with_query(None))
        """The server's URL without any password, for messages."""

    async def query(self, expression: str, *, at_ms: int) -> list[Series]:
        query = {**self._url.query, "query": expression, "time": f"{at_ms / 1000:.3f}"}
        try:
            async with self._session.get(self._url / "api/v1/query", params=query) as response:
                status = f"{response.status} {response.reason}"
                body = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = error if isinstance(error, OSError) and str(error) else type(error).__name__
            raise Error(f"cannot reach {self.name}: {cause}") from None
        try:
            # Samples come as strings.
            answer = msgspec.json.decode(body, type=_Answer, strict=False)
        except msgspec.DecodeError:
            raise Error(f"{self.name} answered {status}, and not as Prometheus does") from None
        if answer.status != "success":
            raise Error(f"{self.name} refused the query: {answer.error}")
        return answer.data.result


@asynccontextmanager
async def connect(address: str, *, token: str = "") -> AsyncIterator[Prometheus]:
    try:
        url = URL(address)
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host:
        shown = quoted(address.rpartition("@")[2])
        raise InputError(f"{shown} is no URL; write one such as http://localhost:9090")
    if token and (url.user or not token.isprintable()):
        raise InputError("give either a token of one line, or a user in the URL")
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    timeout = aiohttp.ClientTimeout(total=_TIMEOUT_SECONDS)
    async with aiohttp.ClientSession(headers=headers, timeout=timeout) as session:
        yield Prometheus(session, url)
