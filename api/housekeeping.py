"""An API replica's care of the file store: it writes snapshots, and deletes what is old."""

import asyncio
import logging
import random
import time
from collections.abc import Iterable

from ..broker.topics import JOB_RETENTION_S
from ..store.files import FileStore, WrongStore
from ..store.snapshots import Snapshots
from ..store.uploads import Uploads
from ..store.view import JobView

logger = logging.getLogger("fairlane.api")

_SNAPSHOT_AFTER_EVENTS = 5000
_LOOK_EVERY_S = 5.0

# A snapshot is a whole copy. The pause after one is this many times as long as it took.
_REST_FACTOR = 20


async def keep_house(files: FileStore, views: Iterable[JobView]) -> None:
    snapshots = Snapshots(files)
    async with asyncio.TaskGroup() as tasks:
        for view in views:
            tasks.create_task(_keep_snapshotting(files, view))
        while True:
            try:
                for delete in (files.delete_job_files, snapshots.delete):
                    await asyncio.to_thread(delete, time.time() - JOB_RETENTION_S)
                await asyncio.to_thread(Uploads(files).delete_expired, time.time())
            except WrongStore:
                pass  # It may be another deployment's.
            except OSError as error:
                logger.warning("cannot delete old files from the file store: %s", error)
            await asyncio.sleep(3600)


async def _keep_snapshotting(files: FileStore, view: JobView) -> None:
    snapshots, covered, pause_s = Snapshots(files), 0, _LOOK_EVERY_S
    while True:
        await asyncio.sleep(pause_s * random.uniform(1, 1.2))
        if view.events_saved - covered < _SNAPSHOT_AFTER_EVENTS or files.is_wrong:
            continue
        folded, began = view.events_saved, time.monotonic()
        if await asyncio.to_thread(_write_unless_fresh, snapshots, view, pause_s):
            covered = folded
            pause_s = max(_LOOK_EVERY_S, _REST_FACTOR * (time.monotonic() - began))


def _write_unless_fresh(snapshots: Snapshots, view: JobView, fresh_s: float) -> bool:
    """Another replica may just have written one."""
    try:
        latest = snapshots.newest_first(view.file.topic_id)[:1]
    except OSError:
        latest = []
    if latest and 0 <= time.time() - latest[0].made_at < fresh_s:
        return False
    snapshots.write(view.file)
    return True
