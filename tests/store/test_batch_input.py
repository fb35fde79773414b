"""Lines of a batch's file, as other programs and other clouds write them."""

import io
import json
import random

from fairlane.store.batch_input import Row, read_rows
from fairlane.store.text_files import mend_json, mend_text

CHAT = "/v1/chat/completions"


def rows(*lines, urls=(CHAT,), max_body_bytes=1000):
    file = io.BytesIO("\n".join(map(json.dumps, lines)).encode())
    return list(read_rows(file, urls, max_body_bytes))


def test_mending_changes_lone_surrogates_and_nothing_else():
    draw = random.Random(0)
    pieces = ["\ud83d", "\ude00", "😀", "\\", "\\ud83d", "u", "é", '"']
    for _ in range(2000):
        text = "".join(draw.choices(pieces, k=draw.randrange(6)))
        joined = json.loads(written := json.dumps(text))
        wanted = "".join("\ufffd" if "\ud800" <= c <= "\udfff" else c for c in joined)
        assert json.loads(mend_json(written)) == mend_text(text) == wanted
    assert mend_json(r'"\uD83D\uDE00\uD83D"') == r'"\uD83D\uDE00\ufffd"'


def test_half_an_emoji_costs_no_row_wherever_it_is():
    found = rows(
        {"custom_id": "a\ud83d", "url": CHAT, "body": {"text": "cut \ud83d"}},
        {"custom_id": "a\ud83e", "url": CHAT, "body": {}, "note\udc00": "\ud83d"},
    )
    assert found == [
        Row(1, "a\\ud83d", CHAT, rb'{"text": "cut \ufffd"}'),
        Row(2, "a\\ud83e", CHAT, b"{}"),
    ]


def test_a_url_may_leave_out_v1_as_azures_do():
    urls = ("/v1/completions", CHAT)
    short, huge, wrong = rows(
        {"custom_id": "a", "url": "/chat/completions", "body": {}},
        {"custom_id": "b", "url": "/chat/completions", "body": {"text": "x" * 20_000}},
        {"custom_id": "c", "url": "/responses", "body": {}},
        urls=urls,
    )
    assert (short.url, huge.url, huge.body, wrong.code) == (CHAT, CHAT, None, "invalid_url")
