"""The limits on the API's work with tables, and the files that a report leaves."""

import asyncio
import os
import subprocess
import sys
import time
from contextlib import AsyncExitStack

import psutil
import pytest

from fairlane.batches.reports.workspaces import READING, Children, Limits, Workspaces
from fairlane.schemas.errors import Refusal
from fairlane.store.files import FileStore
from fairlane.store.uploads import Uploads, file_id


def test_a_tenant_waits_behind_its_own_tables_and_not_another_s():
    async def scenario():
        children, lent = Children(), []

        async def borrow(tenant):
            async with children.lend(tenant, READING):
                lent.append(tenant)
                await asyncio.Event().wait()

        tasks = [asyncio.create_task(borrow(tenant)) for tenant in "aaaabc"]
        await asyncio.sleep(0)
        assert lent == ["a", "a", "b"]
        tasks[0].cancel()
        await asyncio.wait(tasks[:1])
        await asyncio.sleep(0)
        assert lent[3:] == ["c"]

    asyncio.run(scenario())


def test_work_is_refused_past_its_limits_and_stops_when_its_client_leaves():
    async def refusal(work):
        with pytest.raises(Refusal) as caught:
            await work
        return caught.value.status, caught.value.message

    async def scenario():
        workspaces = Workspaces()
        async with AsyncExitStack() as stack:
            workspace, *_ = [
                await stack.enter_async_context(workspaces.open("a")) for _ in range(8)
            ]
            assert (await refusal(workspaces.open("a").__aenter__()))[0] == 429
            await stack.enter_async_context(workspaces.open("b"))
            status, message = await refusal(workspace.call(Limits(0.05, 2**30), sum, range(2**62)))
            assert status == 413 and "takes more than 0.05 s of CPU time" in message

            child = psutil.Process(await workspace.call(READING, os.getpid))
            waiting = asyncio.create_task(workspace.call(READING, time.sleep, 100))
            await asyncio.sleep(0.05)
            waiting.cancel()
            await asyncio.wait([waiting])
            assert not child.is_running()
        assert not workspace.folder.exists()

    asyncio.run(scenario())


def test_the_api_loads_no_library_for_tables():
    script = "import sys, fairlane.cli.process.replica; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert "fairlane.batches.reports.tasks" in loaded.split()
    assert {"torch", "openpyxl", "pyarrow", "babel", "pypdf", "docx"}.isdisjoint(loaded.split())


def test_attachments_expire_with_their_file_or_as_orphans(tmp_path):
    files, now = FileStore(str(tmp_path)), time.time()
    uploads, (brief, kept, orphan) = Uploads(files), (file_id(now) for _ in range(3))
    for id in (brief, kept, orphan):
        files.write(Uploads.attachment("acme", id, "table"), [b"text"])
    uploads.put("acme", brief, [b"{}"], "a", "report", 3600)
    uploads.put("acme", kept, [b"{}"], "b", "report", 30 * 86400)

    def left(days):
        uploads.delete_expired(now + days * 86400)
        return {each.stem for each in tmp_path.rglob("*.table")}

    assert [left(days) for days in (0, 1, 8, 31)] == [
        {brief, kept, orphan},
        {kept, orphan},
        {kept},
        set(),
    ]
    assert uploads.stored_bytes("acme") == 0
