"""What a file's first lines say of a batch's size."""

import json

import pytest

from fairlane.batches.creation import _first_bodies, _size

CHAT = {"messages": [{"role": "user", "content": "word" * 99}]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_rows_are_counted_from_the_files_start(encoding):
    data = ((json.dumps({"body": CHAT}) + "\r\n") * 5000).encode(encoding)
    assert _first_bodies(data[:100_000], len(data))[1] == pytest.approx(5000, rel=0.01)


@pytest.mark.parametrize(
    ("body", "tokens"),
    [
        (CHAT, (130, None, 0)),
        (CHAT | {"max_completion_tokens": 9, "ignore_eos": True}, (130, 9, 9)),
        ({"prompt": [5] * 40, "max_tokens": -1, "min_tokens": 3}, (40, None, 3)),
    ],
)
def test_a_row_is_sized_by_its_text_and_its_limits(body, tokens):
    size = _size([body], 1, True)
    assert (size.prompt_tokens, size.max_tokens, size.min_tokens) == tokens
