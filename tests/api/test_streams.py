"""A token's way to a client: filled into a template, and written from the fold's callback."""

import asyncio
import json
import re
import socket
from contextlib import asynccontextmanager

import pytest

from fairlane.cli.process.http_connection import _ReplyWriter
from fairlane.cli.process.http_server import HttpServer, Listener
from fairlane.core.folds.fold import fold
from fairlane.protocols.choices import JobStream
from fairlane.protocols.output import Source
from fairlane.protocols.registry import ADAPTERS
from fairlane.protocols.streams import Stream
from fairlane.schemas import wire
from fairlane.schemas.bodies.requests import StreamOptions
from fairlane.schemas.inference.sampling import Sampling
from fairlane.schemas.reply_options import Reading, ReplyOptions
from fairlane.text.replies.families import THOUGHT_FORMATS

from ..builders import queued
from ..in_process import offer, replica

THINKS = next(name for name, each in THOUGHT_FORMATS.items() if each.closer == "</think>")
WORDS = ["a", ' "100%"', "%(text)b", "", "\n", " é😀", "\0\\", " z"]
TEXTS = ["<think>", *WORDS, "</think>", *WORDS, *WORDS]
CHAT, RESPONSES = ADAPTERS[wire.Route.CHAT], ADAPTERS[wire.Route.RESPONSES]
RUNNING_USAGE = StreamOptions(include_usage=True, continuous_usage_stats=True)
STREAMS = {
    "chat": lambda source: CHAT.stream(source, StreamOptions(include_usage=True)),
    "completions": lambda source: ADAPTERS[wire.Route.COMPLETIONS].stream(source, None),
    "messages": lambda source: ADAPTERS[wire.Route.MESSAGES].stream(source, None),
    "responses": lambda source: RESPONSES.stream(source, None),
    "resumed response": lambda source: type(RESPONSES.stream(source, None))(source, after=8),
    "job": lambda source: JobStream(source, CHAT.delta_format(source), 0),
    "resumed job": lambda source: JobStream(source, CHAT.delta_format(source), 15),
    "running usage": lambda source: CHAT.stream(source, RUNNING_USAGE),
}


@pytest.mark.parametrize("name", STREAMS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"reading": Reading(THINKS)},
        {"reading": Reading(THINKS), "hides_thoughts": True, "signs_thoughts": True},
        {"token_ids": True},
    ],
    ids=["plain", "thinking", "hidden thinking", "token ids"],
)
def test_templates_change_no_byte_of_a_stream(tiny_model_files, monkeypatch, name, options):
    n = 2 if name in ("chat", "completions", "job") else 1
    job = fold(queued(n=n), wire.Started("job", 1, "w"), 1)
    for at, text in enumerate(TEXTS):
        for choice in range(n):
            finish = "stop" if at == len(TEXTS) - 1 else None
            fold(job, wire.Output("job", 1, "w", choice, at, [100 + at], text, finish), 2)
    assert fold(job, wire.Completed("job", 1, "w", job.positions), 3)
    options = ReplyOptions(request_id="%d", response={"background": False}, **options)
    source = Source(job, tiny_model_files, wire.Ticket(1, "job", [[1]], Sampling(99), n, options))

    def played():
        stream = STREAMS[name](source)
        ending = getattr(stream, "ending", lambda failure: stream.frames(0))
        return stream.frames(0, *job.journal).text + ending(None).text

    fill, filled = Stream._fill, []
    monkeypatch.setattr(Stream, "_fill", lambda *all: filled.append(fill(*all)) or filled[-1])
    with_templates = played()
    monkeypatch.setattr(Stream, "_from_template", lambda *_: None)
    assert with_templates == played()
    if not (options.token_ids or name == "running usage"):
        assert len(filled) >= 5


@asynccontextmanager
async def job_stream(client):
    """Yields a function that publishes a job's next token, and a reader of the job's stream."""
    author, positions = ((await offer(client)).json()["id"], 1, "w"), iter(range(10**6))
    await client.events.publish("tiny", 0, [wire.Started(*author)])

    async def publish(text):
        output = wire.Output(*author, 0, next(positions), [5], text)
        await client.events.publish("tiny", 0, [output if text else wire.Cancelled(author[0], "")])

    listener = Listener("127.0.0.1", 0)
    listener.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 16384)
    server = HttpServer(client.app, listener)
    reader, writer = await asyncio.open_connection(*listener.socket.getsockname())
    writer.write(f"GET /v1/jobs/{author[0]}/events HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
    try:
        await reader.readuntil(b"\r\n\r\n")
        yield publish, reader
    finally:
        writer.close()
        server.should_exit = True
        await server.task


async def deltas(reader):
    """The id and the text of each `delta` event, from a body whose chunks must be well formed."""
    while size := int(await reader.readline(), 16):
        chunk = (await reader.readexactly(size + 2)).decode()
        assert chunk.endswith("\r\n")
        for id, data in re.findall(r"id: (\d+)\nevent: delta\ndata: (.*)\n\n", chunk):
            yield int(id), json.loads(data)["text"]


def test_a_reader_is_written_to_directly_while_it_keeps_up_and_else_buffers_nothing(
    tmp_path, tiny_model_files, monkeypatch
):
    write, backlogs = _ReplyWriter.write_chunk, []

    def noting(writer, data):
        backlogs.append(writer.transport.get_write_buffer_size())
        write(writer, data)

    monkeypatch.setattr(_ReplyWriter, "write_chunk", noting)

    async def play():
        async with replica(tmp_path, tiny_model_files) as client, job_stream(client) as opened:
            publish, events = opened[0], deltas(opened[1])
            for index, word in enumerate("abcde", 2):
                await publish(word)
                assert await anext(events) == (index, word)
            assert len(backlogs) >= 3

            long_texts = [str(n % 10) * 50_000 for n in range(60)]
            for text in long_texts:
                await publish(text)
            assert len(backlogs) < len(long_texts) and max(backlogs) <= 64 * 1024
            assert [await anext(events) for _ in long_texts] == list(enumerate(long_texts, 7))

            backlogs.clear()
            for index, word in enumerate("xyz", 67):
                await publish(word)
                assert await anext(events) == (index, word)
            await publish("")
            assert backlogs and [each async for each in events] == []

    asyncio.run(play())
