"""Batches in the job view and the file store, without processes."""

import io
import json
import random
import time

import pytest

from fairlane.batches.files import BatchFiles
from fairlane.core.batches.windows import Windows
from fairlane.core.partitions.layout import Layout
from fairlane.schemas import wire
from fairlane.schemas.batches import BatchState, Phase, row_id
from fairlane.schemas.jobs import MODEL_CHANGED
from fairlane.store.batch_input import read_rows
from fairlane.store.files import FileStore
from fairlane.store.uploads import Uploads, file_id

from ..builders import accepted, job_view

URL = wire.Route.COMPLETIONS
ROWS = 12


def created(id="b", tenant="a", file="f"):
    return wire.BatchCreated(id, tenant, URL, file, "24h", 1000.0, 3600, 0.0, notify=True)


def wishes(batch, rng):
    """What some feeder, worker or client might write on seeing the batch as it is."""
    fed = batch.fed
    yield wire.BatchValidated("b", "rows", ROWS)
    yield accepted(row_id("b", fed), 10, row=wire.Row("b", fed, str(fed), 0.0))
    yield wire.RowRefused("b", fed, str(fed), 400, "bad", "Bad.")
    for position in batch.again:
        again = wire.Row("b", position, str(position), 0.0, batch.next_round(position))
        yield accepted(row_id("b", position, again.round), 10, row=again)
        yield wire.RowRefused("b", position, str(position), 400, "bad", "Bad.")
    for position in batch.open:
        name = batch.job_id(position)
        yield wire.Cancelled(name, "Why.")
        yield wire.Started(name, 1, "w")
        yield wire.Failed(name, 1, "w", MODEL_CHANGED, "Why.")
    some = tuple(rng.sample(sorted(batch.uncollected), rng.randint(0, len(batch.uncollected))))
    yield wire.BatchCollected("b", len(batch.segments), some, wire.Segment(json.dumps(some)))
    yield from (wire.BatchFinished("b"), wire.BatchExpired("b"), created())
    if rng.random() < 0.03:
        yield wire.BatchCancelled("b")


@pytest.mark.parametrize("seed", range(30))
def test_every_row_is_collected_once_whatever_is_late_or_repeated(tmp_path, seed):
    rng, written, segments = random.Random(seed), [], []
    view = job_view(tmp_path)
    view.resume("topic", 0, 0)
    view.apply(0, 1.0, [created()])
    offset = 0
    while batch := view.batches.get("b"):
        offset, segments = offset + 1, list(batch.segments)
        written.append(rng.choice(list(wishes(batch, rng))))
        view.apply(offset, 1.0, [rng.choice(written[-rng.choice((1, 1, 50)) :])])
        if rng.random() < 0.01:
            view.close()
            view = job_view(tmp_path)
            assert view.resume("topic", 0, offset + 1) == offset + 1
    batch = view.get_batch("b")
    collected = [position for each in segments for position in json.loads(each.output)]
    assert sorted(collected) == list(range(batch.fed))
    assert batch.phase is Phase.CANCELLED or (batch.phase, batch.fed) == (Phase.COMPLETED, ROWS)
    assert (batch.failed, view.live) == (batch.total, {})
    view.close()
    view = job_view(tmp_path)
    view.resume("topic", 0, offset + 1)
    assert [each.type for each in view.notices.values()] == [f"batch.{batch.phase}"]
    view.close()


def test_tenants_share_the_cap_on_rows_before_their_batches_do():
    tenants = enumerate("aaab")
    batches = [BatchState(created(str(n), name), 0, Phase.IN_PROGRESS) for n, name in tenants]

    def window(batch, slots, cap):
        return Windows(batch.spec.tenant, batches, {}, 0).size(batch, slots, cap)

    assert [window(each, 1000, 600) for each in batches] == [100, 100, 100, 300]
    assert [window(batches[0], slots, 9000) for slots in (0, 100)] == [64, 200]


def test_rows_that_share_a_prefix_are_fed_together(tmp_path):
    prompts = [f"{'ab'[n % 2] * 300} {n}" for n in range(5)] + ["z", "y"]
    lines = [
        {"custom_id": str(n), "url": URL, "body": {"prompt": p}} for n, p in enumerate(prompts)
    ]
    files = FileStore(str(tmp_path))
    content = ["\n".join(map(json.dumps, lines)).encode()]
    upload = Uploads(files).put("a", file_id(0), content, "in", "batch", 60)
    batch = BatchState(created(file=upload.id), 0)
    batch.rows_file = BatchFiles(files, batch).validate(10_000, Layout()).rows_file
    assert [row.custom_id for row in BatchFiles(files, batch).rows(1)] == list("241356")


def test_files_expire_and_so_does_what_a_crash_left(tmp_path):
    files, now = FileStore(str(tmp_path)), time.time()
    uploads = Uploads(files)
    short, long = (uploads.put("a", file_id(now), [b"x"], "n", "batch", s) for s in (60, 10**6))
    files.write(uploads.content("a", file_id(now)), [b"no record"])
    uploads.delete_expired(now + 8 * 86400)
    assert sorted(path.name for path in tmp_path.glob("uploads/*/*")) == [
        long.id,
        f"{long.id}.json",
    ]
    assert (uploads.get("a", short.id), uploads.get("b", long.id)) == (None, None)


LINES = [
    json.dumps({"custom_id": n, "url": URL, "body": {"p": "é€"}}, ensure_ascii=False) for n in "aü"
]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", "\n \n"])
def test_a_file_of_requests_reads_the_same_however_it_was_saved(encoding, ending):
    def read(data):
        return [row[1:] for row in read_rows(io.BytesIO(data), [URL], 1000)]

    assert read((ending.join(LINES) + ending).encode(encoding)) == read("\n".join(LINES).encode())


def test_a_file_in_two_encodings_is_refused():
    data = LINES[0].encode() + b"\n" + LINES[1].encode("cp1252")
    (error,) = read_rows(io.BytesIO(data), [URL], 1000)
    assert (error.code, "not all UTF-8" in error.message) == ("invalid_encoding", True)
