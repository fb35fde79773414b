"""One HTTP connection: uvicorn's, with bounds that hold before any key is known."""

import asyncio
from typing import Any, cast

import httptools
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from ...api.http.outgoing import DIRECT_WRITER

_MAX_HEAD_BYTES = 64 * 1024

# Left to itself, the event loop reads 256 KiB from each connection in each of its turns.
_READ_BYTES = 32 * 1024
_buffer = memoryview(bytearray(_READ_BYTES))


class _ReplyWriter:
    """The transport for one reply, and its `DirectWriter`.

    The head waits for the body until the loop's next turn, so that one system call sends both.
    """

    def __init__(self, transport: asyncio.Transport, flow: FlowControl) -> None:
        self.transport, self._flow, self.is_closing = transport, flow, transport.is_closing
        # None until the head has come.
        self._unsent: bytes | None = None

    def write(self, data: bytes) -> None:
        if self._unsent is None:
            self._unsent = data
            asyncio.get_running_loop().call_soon(self._flush)
        else:
            data, self._unsent = self._unsent + data, b""
            self.transport.write(data)

    def close(self) -> None:
        self._flush()
        self.transport.close()

    def is_ready(self) -> bool:
        return not (self._unsent or self._flow.write_paused or self.is_closing())

    def write_chunk(self, data: bytes) -> None:
        self.transport.write(b"%x\r\n%b\r\n" % (len(data), data))

    def _flush(self) -> None:
        if self._unsent and not self.is_closing():
            self.write(b"")


class _Http(HttpToolsProtocol):
    """uvicorn's protocol, with bounds on the time and the size of a request's head.

    The bound on time is uvicorn's keep-alive timer, which here runs until a head is whole.

    uvicorn loses the body of a request that offers to switch protocols, as Java's HttpClient does
    with `Upgrade: h2c`, because its parser stops at the end of such a head. So that head is parsed
    a second time, without the offer.
    """

    _head_bytes: int | None = None
    _head_to_repeat = b""

    def connection_made(self, transport: asyncio.Transport) -> None:
        super().connection_made(transport)
        self.timeout_keep_alive_task = self.loop.call_later(
            self.timeout_keep_alive, self.timeout_keep_alive_handler
        )

    def connection_lost(self, exc: Exception | None) -> None:
        self._unset_keepalive_if_required()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._head_bytes is not None:
            if self._head_bytes > _MAX_HEAD_BYTES:
                return self.send_400_response(f"The headers are above {_MAX_HEAD_BYTES} bytes.")
            self._head_bytes += len(data)
        self._parse(data)
        cycle = self.cycle
        if cycle and cycle.more_body and cycle.body and not cycle.response_complete:
            # Until the route has taken this much, which resumes it.
            self.flow.pause_reading()
        return None

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_bytes = 0

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade() and b"upgrade" in dict(self.headers):
            self._head_to_repeat = self._plain_head()
            return
        self._head_bytes = None
        self._unset_keepalive_if_required()
        super().on_headers_complete()
        if self.scope["method"] != "HEAD":
            writer = self.cycle.transport = cast(Any, _ReplyWriter(self.transport, self.flow))
            self.scope["extensions"] = {DIRECT_WRITER: writer}

    def on_message_complete(self) -> None:
        if not self._head_to_repeat:
            super().on_message_complete()

    def _parse(self, data: bytes) -> None:
        while True:
            try:
                return self.parser.feed_data(data)
            except httptools.HttpParserError:
                self.logger.warning(complaint := "Invalid HTTP request received.")
                return self.send_400_response(complaint)
            except httptools.HttpParserUpgrade as stop:
                if not self._head_to_repeat:
                    return self.send_400_response("CONNECT is not supported.")
                data, self._head_to_repeat = self._head_to_repeat + data[stop.args[0] :], b""
            # After `Connection: close`, the old parser would skip all that follows.
            self.parser = httptools.HttpRequestParser(self)
            self.parser.set_dangerous_leniencies(lenient_data_after_close=True)

    def _plain_head(self) -> bytes:
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        fields = (b"%b: %b\r\n" % field for field in self.headers if field[0] != b"upgrade")
        return b"%b %b HTTP/%b\r\n%b\r\n" % (method, self.url, version, b"".join(fields))


class Connection(asyncio.BufferedProtocol):
    """Feeds `_Http` from a buffer, since only such a protocol can choose the size of a read."""

    def __init__(self, **settings: Any) -> None:
        self._http = _Http(**settings)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._http.connection_made(cast(asyncio.Transport, transport))

    def connection_lost(self, exc: Exception | None) -> None:
        self._http.connection_lost(exc)

    def get_buffer(self, sizehint: int) -> memoryview:
        return _buffer

    def buffer_updated(self, nbytes: int) -> None:
        self._http.data_received(bytes(_buffer[:nbytes]))

    def pause_writing(self) -> None:
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._http.resume_writing()
