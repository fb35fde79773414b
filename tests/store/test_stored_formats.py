"""What a release stored must open whole in every later one. The samples are never edited."""

import json
import shutil
from contextlib import closing
from pathlib import Path
from typing import get_args

import pytest

from fairlane.batches.files import BatchFiles
from fairlane.broker.backends.embedded import EmbeddedLog
from fairlane.schemas import wire
from fairlane.schemas.batches import BatchState
from fairlane.schemas.inference.scores import Rows
from fairlane.schemas.policy import Policy
from fairlane.store.files import FileStore
from fairlane.store.uploads import Uploads

from ..builders import job_view

SAMPLES = Path(__file__).parents[1] / "samples" / "v1"
RECORDS = json.loads((SAMPLES / "records.json").read_text())
LATER_EVENTS = json.loads((SAMPLES / "moves.json").read_text())
for version in ("v2", "v3"):
    LATER_EVENTS += json.loads((SAMPLES.with_name(version) / "records.json").read_text())["events"]
LATER_EVENTS += json.loads((SAMPLES.with_name("v3") / "deadlines.json").read_text())


def holds(decoded, stored):
    """Everything that was stored is there, whatever has been added since."""
    if isinstance(stored, dict):
        return all(holds(decoded[name], value) for name, value in stored.items())
    return decoded == stored


def grown(value):
    """With a field from the future beside each `id`."""
    if isinstance(value, list):
        return list(map(grown, value))
    if isinstance(value, dict):
        fields = {name: grown(each) for name, each in value.items()}
        return fields | ({"from_the_future": [1]} if "id" in value else {})
    return value


@pytest.mark.parametrize("change", [lambda record: record, grown], ids=["as stored", "grown"])
def test_every_record_decodes_whole(change):
    for kind in (wire.Ticket, wire.TicketHeader, wire.Heartbeat, wire.Pause, wire.PolicyRecord):
        for record in RECORDS[kind.__name__]:
            decoded = wire.decode(json.dumps(change(record)).encode(), kind)
            assert holds(json.loads(wire.encode(decoded)), record)
    kinds = set()
    for record in RECORDS["events"] + LATER_EVENTS:
        events, problems = wire.decode_events(json.dumps(change(record)).encode())
        assert (json.loads(wire.encode(events)), problems) == (record["events"], [])
        kinds.update(map(type, events))
    assert kinds == set(get_args(wire.Event)) - {wire.Unreadable}


def test_stored_log_probabilities_keep_their_meaning():
    output = wire.decode_events(json.dumps(RECORDS["events"][1]).encode())[0][1]
    (score,) = Rows(output.scores.data, output.token_ids, 1)
    assert (*score[:3], *score.top_ids, *score.top_logprobs) == (5, -0.5, 1, 5, -0.5)


def test_a_stored_policy_is_still_valid():
    policy = Policy.model_validate(RECORDS["PolicyRecord"][0]["policy"])
    assert (policy.queue.capacity, list(policy.tenant_by_key_hash.values())) == (500, ["acme"])


def test_stored_uploads_and_a_batchs_rows_open(tmp_path):
    files = FileStore(str(shutil.copytree(SAMPLES / "files", tmp_path / "files")))
    (upload,) = Uploads(files).after("a", None, newest_first=True)
    assert (upload.filename, files.read(Uploads.content("a", upload.id))) == ("in.jsonl", b"{}\n")
    spec = wire.decode_events(json.dumps(RECORDS["events"][2]).encode())[0][0]
    batch = BatchState(spec, 0.0, rows_file="batches/20000/b/rows-a")
    rows = [(row.custom_id, bytes(row.body)) for row in BatchFiles(files, batch).rows(0)]
    assert rows == [("x", b'{"prompt": "Hi"}'), ("y", b"null")]


@pytest.mark.parametrize("with_view", [True, False])
def test_the_sqlite_files_open_with_every_job_in_them(tmp_path, with_view):
    for name in ["log.sqlite", "view.0.sqlite"][: 1 + with_view]:
        shutil.copy(SAMPLES / name, tmp_path)
    view = job_view(tmp_path)
    with closing(EmbeddedLog(tmp_path)) as log:
        offset = view.resume(*log.extent("events"))
        assert offset == (log.extent("events").end if with_view else 0)
        for record in log.read_at("events", offset):
            view.apply(record.offset, record.at, wire.decode_events(record.value)[0])
        assert json.loads(log.read_at("jobs", 0)[0].value) == RECORDS["Ticket"][0]
        assert log.committed("workers") == {"jobs": 1}
    done, running = view.get("done"), view.live["running"]
    assert (done.status, done.attempt, done.texts()) == ("completed", 2, ["Zoë"])
    assert (running.owner, running.choices[0].token_ids) == ("w2", [7])
    codes = [view.get(name).error.code for name in ("failed", "cancelled", "shed", "ttl", "late")]
    assert codes == ["bad_ticket", "cancelled", "shed", "ttl_expired", "timed_out"]
