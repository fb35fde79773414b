"""The batches that outlast the job view, and who may see a batch."""

import asyncio
import math
import time

from fairlane.schemas import wire
from fairlane.schemas.batches import BatchState
from fairlane.store.batch_archive import BatchArchive
from fairlane.store.files import FileStore

from ..batching import COMPLETIONS, line
from ..in_process import replica, until

STAFF = {"staff": {"keys": ["staff"], "admin": True}}


def test_a_list_of_reports_reads_no_other_batchs_record(tmp_path, monkeypatch):
    archive, read = BatchArchive(files := FileStore(str(tmp_path))), []
    for id in ("batch_plain", "batch_report"):
        spec = wire.BatchCreated(
            id, "a", wire.Route.CHAT, "f", "1h", 3600, 60, 0, is_report="report" in id
        )
        archive.put("m", BatchState(spec, 1, finished_at=2))
    monkeypatch.setattr(
        files, "read", lambda name: read.append(name) or files.read_up_to(name, 0, None)
    )
    (found,) = archive.between("a", 0, math.inf, True, (), 3)
    assert (found.batch.id, len(read)) == ("batch_report", 1)
    assert len(list(archive.between("a", 0, math.inf, None, (), 3))) == 2


def test_a_later_tenant_of_the_name_sees_no_batch_running_or_archived(tmp_path, tiny_model_files):
    async def run():
        async with replica(tmp_path, tiny_model_files) as client:

            async def become(**acme):
                client.headers["x-api-key"] = "staff"
                for tenants in (STAFF, STAFF | {"acme": acme}):
                    (
                        await client.put("/admin/policy", json={"tenants": tenants})
                    ).raise_for_status()
                client.headers["x-api-key"] = acme["keys"][0]

            async def shown():
                return [(await client.get(path)).text for path in ("/v1/batches", "/metrics")]

            async def are_validated():
                return "validating" not in (await shown())[0]

            async def is_archived():
                return BatchArchive(FileStore(str(tmp_path / "files"))).get("acme", failed, 0)

            await become(keys=["old"])
            form = {"data": {"purpose": "batch"}, "files": {"file": ("in.jsonl", line(1).encode())}}
            file = (await client.post("/v1/files", **form)).json()["id"]
            body = {"input_file_id": file, "endpoint": COMPLETIONS, "finish_by": time.time() + 600}
            running, failed = [
                (await client.post("/v1/batches", json=body)).json()["id"] for _ in range(2)
            ]
            await until(are_validated)
            # As one of its parts would, past its own feeder.
            await client.events.publish(tiny_model_files.name, 0, [wire.BatchFailed(failed, ())])
            await until(is_archived)
            assert all(running in text for text in await shown())

            await become(keys=["new"])
            assert not [text for text in await shown() if running in text or failed in text]
            assert (await client.get(f"/v1/batches/{failed}")).status_code == 404

    asyncio.run(run())
