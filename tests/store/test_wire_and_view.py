import json
import time

import msgspec
import pytest
from msgspec.structs import replace

from fairlane.core.roster import LEASE_S, Roster
from fairlane.schemas import compact, wire
from fairlane.schemas.errors import FatalError
from fairlane.schemas.inference.sampling import Sampling
from fairlane.schemas.jobs import Status
from fairlane.schemas.lanes import Lane
from fairlane.store import job_blobs
from fairlane.store.files import FileStore
from fairlane.store.snapshots import Snapshots
from fairlane.store.view_file import Selection
from fairlane.store.views import Listeners, Views

from ..builders import FINGERPRINT, accepted, job_view, view_keeper


def test_records_round_trip_and_skip_unknown_fields():
    ticket = wire.Ticket(1, "job", [[1, 2]], Sampling(5, logit_bias={7: 1.5}, stop=("é",)))
    grown = json.loads(wire.encode(ticket)) | {"from_the_future": 1}
    assert wire.decode(json.dumps(grown).encode(), wire.Ticket) == ticket


def test_a_bad_event_is_named_without_its_value_and_spoils_no_other():
    record = json.loads(wire.encode_events([accepted("one"), accepted("two")]))
    record["events"][0]["lane"] = "SECRET"
    events, problems = wire.decode_events(json.dumps(record).encode())
    assert events == [wire.Unreadable("one", "field `lane` is not understood"), accepted("two")]
    assert list(map(str, problems)) == ["field `lane` is not understood"]


@pytest.mark.parametrize(
    "data", [b"", b"\xff\x00", b"[]", b'{"v":2,"events":[7]}', b"[" * 99_999, b'{"v":1}']
)
def test_a_record_that_cannot_be_read_is_reported(data):
    events, problems = wire.decode_events(data)
    assert (events, len(problems)) == ([], 1)


def test_a_large_batch_of_events_is_split_in_order():
    events = [wire.Output(str(n), 1, "w", 0, 0, [1], "x" * 10_000) for n in range(200)]
    records = [each.record for each in compact.pack(events)]
    assert len(records) > 1 and max(map(len, records)) <= wire.MAX_RECORD_BYTES
    assert [event for record in records for event in wire.decode_events(record)[0]] == events


def test_fingerprints_compare_the_parts_that_both_know():
    with_weights = wire.Fingerprint("tok", "tpl", "cfg", "one")
    assert FINGERPRINT.mismatch(with_weights) is None
    assert with_weights.mismatch(wire.Fingerprint("tok", "tpl", "cfg", "two")) == "weights"
    assert FINGERPRINT.mismatch(wire.Fingerprint("tok", "other", "cfg")) == "template"


def beats(roster, names, times):
    for at in times:
        for name in names:
            roster.hear(wire.Heartbeat(1, name, LEASE_S), 1000.0 + at)


def test_silence_counts_only_while_the_reader_is_listening():
    roster = Roster("me")
    beats(roster, ["peer", "me"], range(5))
    # The broker was away for a minute.
    beats(roster, ["me"], range(65, 74))
    assert not roster.is_dead("peer") and not roster.is_dead("never-heard")
    beats(roster, ["me"], range(74, 77))
    assert roster.is_dead("peer") and roster.is_dead("never-heard")


@pytest.mark.parametrize("outage_s", [0, 60])
def test_a_process_that_starts_does_not_count_those_that_died_long_ago(outage_s):
    roster = Roster("me")
    beats(roster, ["crashed", "peer"], range(5))
    beats(roster, ["peer"], range(5, 30))
    beats(roster, ["me"], [30 + outage_s])
    assert set(roster.of_kind("tiny", "")) == {"peer", "me"}


def filled_view(folder):
    view = job_view(folder)
    view.resume("topic", 0, 0)
    view.apply(0, 1.0, [accepted("ended"), accepted("live", priority=10)])
    for offset, name in enumerate(("ended", "live"), 1):
        piece = wire.Output(name, 1, "w", 0, 0, [5], "text", "stop")
        view.apply(offset, 2.0, [wire.Started(name, 1, "w"), piece])
    view.apply(3, 3.0, [wire.Completed("ended", 1, "w", [1])])
    return view


def test_a_reopened_view_goes_on_where_it_stopped(tmp_path):
    view = filled_view(tmp_path)
    jobs = [view.get("ended"), view.get("live")]
    view.close()
    restored = []
    listeners = Listeners([lambda job, event: restored.append(job.id)], (), ())
    keeper = view_keeper(tmp_path, "view", Views(), listeners)
    view = keeper.open(0, log_is_compact=False)
    assert view.resume("topic", 0, 9) == 4
    keeper.attach(0)
    assert [view.get("ended"), view.get("live")] == jobs
    assert restored == ["live"]


@pytest.mark.parametrize("extent", [("recreated", 0, 9), ("topic", 7, 9), ("topic", 0, 2)])
def test_a_view_that_does_not_match_the_topic_is_rebuilt(tmp_path, extent):
    filled_view(tmp_path).close()
    view = job_view(tmp_path)
    assert view.resume(*extent) == extent[1]
    assert view.get("ended") is view.get("live") is None


def test_a_damaged_view_is_rebuilt(tmp_path):
    filled_view(tmp_path).close()
    (tmp_path / "view.0.sqlite").write_bytes(b"not a database" * 1000)
    assert job_view(tmp_path).resume("topic", 0, 9) == 0


def started(folder, snapshots, *extent):
    view = job_view(folder, snapshots=snapshots)
    view.prepare(*extent)
    return view, view.resume(*extent)


def test_a_new_view_starts_from_the_latest_whole_snapshot(tmp_path):
    view, snapshots = filled_view(tmp_path), Snapshots(FileStore(str(tmp_path / "files")))
    for offset in (4, 5, 6):
        view.apply(offset, 4.0, [accepted(f"job{offset}", start_at=float(offset))])
        view.save()
        snapshots.write(view.file)
    newest, _ = snapshots.newest_first("topic")

    fresh, offset = started(tmp_path / "1", snapshots, "topic", 0, 9)
    assert (offset, fresh.live, fresh.get("ended")) == (7, view.live, view.get("ended"))
    assert [fresh.live[name].is_scheduled for name in ("job4", "job5")] == [False, True]
    assert started(tmp_path / "2", snapshots, "recreated", 0, 9)[1] == 0
    assert started(tmp_path / "3", snapshots, "topic", 8, 9)[1] == 8
    path = tmp_path / "files" / newest.name
    path.write_bytes(path.read_bytes()[:-100])
    assert started(tmp_path / "4", snapshots, "topic", 0, 9)[1] == 6
    snapshots.delete(before=time.time() + 1)
    assert started(tmp_path / "5", snapshots, "topic", 0, 9)[1] == 0


def stream(view, offsets, tokens=300):
    """Each record has that many tokens for the job's two choices."""
    for offset in offsets:
        start = view.live["job"].positions[0]
        places = [(choice, at) for at in range(start, start + tokens // 2) for choice in (0, 1)]
        view.apply(offset, 2.0, [wire.Output("job", 1, "w", *at, [at[1]], "é") for at in places])
        view.save()


def test_a_long_stream_is_written_once_and_opens_whole(tmp_path, monkeypatch):
    view, snapshots = job_view(tmp_path), Snapshots(FileStore(str(tmp_path / "files")))
    view.resume("topic", 0, 0)
    view.apply(0, 1.0, [accepted(n=2), wire.Started("job", 1, "w")])
    sizes, encode = [], job_blobs._encode
    monkeypatch.setattr(job_blobs, "_encode", lambda v: sizes.append(len(encode(v))) or encode(v))
    stream(view, range(1, 42))
    assert sum(sizes) < 2 * len(encode(job := view.live["job"]))
    snapshots.write(view.file, ids_since=0)
    worker = job_view(tmp_path / "worker", keep_results=False, snapshots=snapshots)
    worker.prepare("topic", 0, 42)
    assert (worker.resume("topic", 0, 42), worker.live) == (42, {"job": job})

    view.close()
    view = job_view(tmp_path)
    assert (view.resume("topic", 0, 42), view.live) == (42, {"job": job})
    stream(view, range(42, 45))
    job = view.live["job"]
    view.apply(45, 3.0, [wire.Cancelled("job", "")])
    view.save()
    assert view.get("job") == job and view.page_later(Selection("a"), 4, 9)() == [job]
    assert view.get_later("job")[1]() is view.get("job")
    view.apply(46, 1500.0, [accepted(at=1500.0)])
    view.save()
    assert view.file.get("job") == view.live["job"]


def test_a_long_job_opens_whole_from_the_blob_that_version_4_made_of_it(tmp_path):
    job, encode = filled_view(tmp_path).get("ended"), msgspec.msgpack.encode
    head = replace(job, journal=[], choices=[replace(job.choices[0], token_ids=[])])
    journal = [encode(job.journal[:2]), encode(job.journal[2:])]
    assert job_blobs.decode(encode((head, journal, [encode([5])]))) == job


@pytest.mark.parametrize("restarts", [False, True])
def test_the_file_is_asked_only_for_an_id_that_can_be_a_repeat(tmp_path, restarts):
    view, keyed = filled_view(tmp_path), {"request_digest": "d", "keep_s": 9000.0}
    view.apply(4, 3.0, [accepted("keyed", **keyed), wire.Cancelled("keyed", "")])
    view.save()
    if restarts:
        view.close()
        (view := job_view(tmp_path)).resume("topic", 0, 9)
    asked, get = [], view.file.get
    view.file.get = lambda job_id: asked.append(job_id) or get(job_id)
    view.apply(5, 500.0, [accepted("ended")])
    view.apply(6, 700.0, [accepted("keyed", at=700.0, **keyed), accepted("new", at=700.0)])
    assert (list(view.live), asked) == (["live", "new"], ["ended", "keyed"])


def test_two_processes_never_share_a_view_file(tmp_path):
    first = filled_view(tmp_path)
    assert job_view(tmp_path).get("ended") is None
    assert first.get("ended").status == "completed"


@pytest.mark.parametrize("saved", [True, False])
def test_pages_filter_and_old_jobs_are_pruned(tmp_path, saved):
    view = filled_view(tmp_path)

    if saved:
        view.save()

    def ids(tenant="a", now=10, **filters):
        return [job.id for job in view.page_later(Selection(tenant, **filters), now, 10)()]

    assert ids() == ["live", "ended"]
    assert ids(status=Status.COMPLETED) == ids(after=view.get("live")) == ["ended"]
    assert ids(lane=Lane.BATCH) == ids(now=1004) == ["live"]
    assert ids(tenant="b") == []
    view.apply(4, 4000.0, [])
    view.close()
    assert job_view(tmp_path).get("ended") is None


def test_the_file_store_keeps_tickets_until_they_are_old(tmp_path):
    files = FileStore(f"file://{tmp_path}/new")
    name = files.put_ticket(b"data")
    files.delete_job_files(before=time.time())
    assert FileStore(str(tmp_path / "new")).read(name) == b"data"
    assert FileStore(str(tmp_path / "new")).marker == files.marker
    files.delete_job_files(before=time.time() + 2 * 86400)
    with pytest.raises(FileNotFoundError):
        files.read(name)
    with pytest.raises(FatalError, match="--files-url"):
        FileStore("nonsense://bucket")
