"""Records of version 2 fold to the same jobs as the events that they stand for."""

import json
import random
import zlib
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import astuple, replace

from fairlane.broker.backends.embedded import EmbeddedLog
from fairlane.schemas import compact, wire
from fairlane.schemas.lanes import Lane
from fairlane.store.files import FileStore
from fairlane.store.snapshots import Snapshots, unfinished_of

from ..builders import accepted, job_view

SAMPLES = Path(__file__).parents[1] / "samples"


def opened(folder, keep_results=True, snapshots=None, extent=("topic", 0, 0)):
    view = job_view(folder, keep_results=keep_results, snapshots=snapshots)
    view.prepare(*extent)
    view.resume(*extent)
    return view


def flushes(rng, jobs):
    """What two workers write, with takeovers, repeated writes, and output that comes too late."""
    lanes = [rng.choice(list(Lane)) for _ in range(jobs)]
    yield [
        accepted(f"job{n}", lane=lane, ticket_offset=lanes[:n].count(lane), n=2)
        for n, lane in enumerate(lanes)
    ]
    attempts, owned, history = [0] * jobs, {"a": {}, "b": {}}, []
    positions = [[0, 0] for _ in range(jobs)]
    for _ in range(60):
        worker, job = rng.choice("ab"), rng.randrange(jobs)
        if rng.random() < 0.3:
            attempts[job] += 1
            owned[worker][job] = (attempts[job], list(positions[job]))
            yield [wire.Started(f"job{job}", attempts[job], worker)]
        events = []
        for job, (attempt, at) in owned[worker].items():
            for _ in range(rng.randrange(4)):
                choice, tokens = rng.randrange(2), rng.sample(range(200_000), rng.choice([1, 1, 3]))
                rare = rng.choice([{}] * 30 + [{"cached_tokens": 2}, {"finish_reason": "stop"}])
                place = (f"job{job}", attempt, worker, choice, at[choice])
                events.append(wire.Output(*place, tokens, rng.choice(["", " é", "😀\0"]), **rare))
                at[choice] += len(tokens)
            if attempt == attempts[job]:
                positions[job] = list(at)
            if rng.random() < 0.02:
                events.append(wire.Released(f"job{job}", attempt, worker))
        # A write that is repeated may have grown.
        yield rng.choice(history[-2:] or [[]]) + events if rng.random() < 0.2 else events
        history.append(events)


def as_runs(events):
    """As a worker hands them over: output that only continues a choice is in runs."""
    outgoing = []
    for event in events:
        is_plain = isinstance(event, wire.Output) and event.position
        if not is_plain or event.finish_reason or event.cached_tokens:
            outgoing.append(event)
            continue
        run, last = replace(compact.Run.of(event), event=None), outgoing and outgoing[-1]
        if isinstance(last, compact.Run) and astuple(run)[:5] == (
            *astuple(last)[:4],
            last.position + len(last.token_ids),
        ):
            last.token_ids = last.token_ids + run.token_ids
            last.sizes, last.texts = last.sizes + run.sizes, last.texts + run.texts
        else:
            outgoing.append(run)
    return outgoing


@pytest.mark.parametrize("seed", range(20))
def test_either_version_gives_the_same_jobs_and_event_ids(tmp_path, seed):
    rng = random.Random(seed)
    plain, packed, worker = opened(tmp_path), opened(tmp_path), opened(tmp_path, False)
    runs = 0
    for offset, events in enumerate(filter(None, flushes(rng, 6))):
        plain.apply(offset, 1.0, events)
        for _, record in compact.pack(as_runs(events), packed.number_of, rng.choice([200, 10**6])):
            unpacked, problems = compact.unpack(record)
            assert problems == []
            runs += sum(isinstance(each, compact.Runs) for each in unpacked)
            packed.apply(offset, 1.0, unpacked)
            worker.apply(offset, 1.0, unpacked)
        if offset == 30:
            packed.close()
            packed = opened(tmp_path, extent=("topic", 0, 31))
    assert runs > 10 and packed.live == plain.live
    assert [job.choices for job in worker.live.values()] == [j.choices for j in plain.live.values()]


def test_a_streamed_token_takes_few_bytes_even_with_one_for_each_stream(tiny_model_files):
    rng, tokenizer = random.Random(0), tiny_model_files.tokenizer
    events = []
    for stream in range(64):
        token = rng.randrange(1000, 49_000)
        place = (str(stream), 1, "worker-0123456789ab", 0, rng.randrange(1, 500))
        events.append(wire.Output(*place, [token], tokenizer.decode([token])))
    ((_, record),) = compact.pack(as_runs(events), lambda id: 4 * (1_000_000 + 7 * int(id)))
    assert len(record) / 64 < 15


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"\xff" * 9,
        zlib.compress(b"SECRET"),
        zlib.compress(bytes(2**25)),
        zlib.compress(msgspec.msgpack.encode((b"", ["w", [1], [1]], b""))),
    ],
    ids=["empty", "not zlib", "not an array", "a bomb", "short columns"],
)
def test_a_damaged_record_is_reported_without_its_content(body):
    events, problems = compact.unpack(b"\x02" + body)
    assert events == [] and len(problems) == 1 and "SECRET" not in str(problems[0])


def test_the_stored_sample_of_version_2_folds_whole(tmp_path):
    sample, view = json.loads((SAMPLES / "v2" / "records.json").read_text()), opened(tmp_path)
    for offset, record in enumerate(sample["compact"]):
        events, problems = compact.unpack(bytes.fromhex(record))
        view.apply(offset, 1.0, events)
        assert problems == []
    job = view.get("job")
    assert (job.status, job.choices[0].token_ids) == ("completed", [5, 6, 7, 70_000, 9])
    assert [each.text for each in job.journal[2:]] == ["Zo", "ë", " says", " hi"]
    for kind in (wire.Heartbeat, wire.LayoutRecord):
        for record in sample[kind.__name__]:
            decoded = wire.decode(json.dumps(record).encode(), kind)
            # Releases no longer run side by side, so nothing reads a heartbeat's `features`.
            record.pop("features", None)
            # That release had no scheduled jobs, which a summary now counts at its end.
            for summary in record.get("summaries", {}).get("m", ()):
                for counts in (summary, *summary[3].values()):
                    counts += [0, 0]
            assert json.loads(wire.encode(decoded)) == record


@pytest.mark.parametrize("is_compact", [False, True])
def test_a_view_of_the_first_release_is_not_trusted_once_records_are_compact(tmp_path, is_compact):
    """That release may have skipped such records, and saved its offset past them."""
    for name in ("log.sqlite", "view.0.sqlite"):
        (tmp_path / name).write_bytes((SAMPLES / "v1" / name).read_bytes())
    view, log = job_view(tmp_path, log_is_compact=is_compact), EmbeddedLog(tmp_path)
    assert view.resume(*log.extent("events")) == (0 if is_compact else log.end("events"))
    log.close()


def test_a_worker_starts_from_the_unfinished_jobs_and_revives_no_job(tmp_path):
    api, snapshots = opened(tmp_path), Snapshots(FileStore(str(tmp_path / "files")))
    events = [
        accepted("ended"),
        wire.Cancelled("ended", "SECRET"),
        accepted("live", ticket_offset=1),
    ]
    api.apply(0, 1.0, [*events, wire.Started("live", 1, "w"), wire.Resized("", 4)])
    api.save()
    snapshots.write(api.file, ids_since=0)
    (brief,) = snapshots.newest_first(unfinished_of("topic"))
    assert b"SECRET" not in (tmp_path / "files" / brief.name).read_bytes()

    worker = opened(tmp_path / "worker", False, snapshots, ("topic", 0, 1))
    assert (worker.live, worker.state.partitions, worker.number_of("live")) == (api.live, 4, 5)
    worker.apply(1, 2.0, [accepted("ended")])
    assert list(worker.live) == ["live"]
    assert opened(tmp_path / "api", True, snapshots, ("topic", 0, 1)).live == {}
