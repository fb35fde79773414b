"""Text files read the same in every encoding that is offered, whatever they hold."""

import io
import logging
import tracemalloc

import pytest
from click.testing import CliRunner

from fairlane.cli.run.command import run
from fairlane.store.batch_input import read_rows
from fairlane.store.text_files import UnreadableText, encoding_of, open_text

# A codec, what goes before the text, and the name that it is reported by.
SAVED = [
    ("utf-8", "", "UTF-8"),
    ("utf-8", "\ufeff", "UTF-8"),
    ("utf-16-le", "\ufeff", "UTF-16"),
    ("utf-16-be", "\ufeff", "UTF-16"),
    ("utf-16-le", "", "UTF-16-LE"),
    ("utf-16-be", "", "UTF-16-BE"),
    ("cp1252", "", "Windows-1252"),
]

# Detection by statistics gets each of these wrong in some encoding.
WESTERN = ["Café", "€5", "£", "Œuvre™", "ÀÉÎÕÜ", "½ ¼ ¾", "é \x1b[31m\0", "é <meta charset=utf-8>"]
OTHERS = ["日本語", "🙂👍🏽", "नमस्ते", "Ã© 一", "{}[]<>|~^"]


@pytest.mark.parametrize(("codec", "mark", "name"), SAVED)
def test_short_and_odd_texts_are_read_and_named_right(codec, mark, name):
    for word in WESTERN + OTHERS * (codec != "cp1252"):
        for text in (f"a{word}", f"text\n{word}\n", f"MZ,text\n1,{word}", f"a{word * 30_000}"):
            file = io.BytesIO((mark + text).encode(codec))
            assert (encoding_of(file), open_text(file).read() == text) == (name, True), text[:20]


@pytest.mark.parametrize(("codec", "letter"), [("utf-8", "é"), ("utf-8", "🙂"), ("cp1252", "é")])
def test_one_letter_deep_in_a_file_decides_even_across_two_chunks(codec, letter):
    for at in range(2**20 - 4, 2**20 + 1):
        for text in ("a" * at + letter, "a" * at + letter + " more\n"):
            assert open_text(io.BytesIO(text.encode(codec))).read()[at:] == text[at:]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"\x1f\x8b\x08\0", "compressed"),
        (b"a\x81b", "not all UTF-8"),
        (b"caf\xe9" + b" " * 2**20 + b"\x81", "not all Windows-1252"),
        ("é".encode() + b" " * 2**20 + b"\xe9", "not all UTF-8"),
        ("text".encode("utf-16")[:-1], "not all UTF-16"),
    ],
    ids=range(5),
)
def test_what_cannot_be_read_is_refused_before_the_first_line(data, words):
    with pytest.raises(UnreadableText, match=words):
        open_text(io.BytesIO(data))


@pytest.mark.parametrize("codec", ["utf-8", "utf-16", "cp1252"])
def test_a_large_file_is_never_held_whole(codec):
    file = io.BytesIO(("a" * 2**24 + "é").encode(codec))
    tracemalloc.start()
    try:
        open_text(file)
        assert tracemalloc.get_traced_memory()[1] < 2**21
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("codec", "said"), [("utf-8-sig", []), ("cp1252", ["reading batch_1 as Windows-1252"])]
)
def test_the_log_names_a_batchs_encoding_unless_it_is_utf8(caplog, codec, said):
    with caplog.at_level(logging.INFO, "fairlane"):
        list(read_rows(io.BytesIO("é".encode(codec)), ["/"], 100, "batch_1"))
    assert caplog.messages == said


@pytest.mark.parametrize(
    ("codec", "said"),
    [("utf-8", []), ("utf-16", ["Reading s.json as UTF-16", "Reading in.csv as UTF-16"])],
)
def test_a_run_names_the_encodings_that_are_not_utf8(tmp_path, monkeypatch, codec, said):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.csv").write_text("café\n", codec)
    (tmp_path / "s.json").write_text("{}", codec)
    # With no rows, it ends before it calls the service.
    words = "in.csv -o out.csv --prompt {café} --schema s.json --url http://127.0.0.1:1"
    result = CliRunner().invoke(run, words)
    assert (result.stderr.splitlines(), str(result.exception)) == (said, "in.csv: it has no rows")
