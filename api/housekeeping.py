"""An API replica's care of the file store: it writes snapshots, and deletes what is old."""

import asyncio
import logging
import random
import time
from collections.abc import Callable, Iterable
from weakref import WeakKeyDictionary

from ..broker.control import Control
from ..broker.topics import JOB_RETENTION_S
from ..schemas.jobs import HORIZON_S
from ..store.batch_archive import BatchArchive
from ..store.files import FileStore, WrongStore
from ..store.snapshots import Snapshots, unfinished_of
from ..store.uploads import Uploads
from ..store.view import JobView
from ..store.views import Views

logger = logging.getLogger("fairlane.api")

_SNAPSHOT_AFTER_EVENTS = 5000
_LOOK_EVERY_S = 5.0
# A half-written file that has not grown for this long has lost its writer.
_ABANDONED_S = 600.0

# A snapshot is a whole copy. The pause after one is this many times as long as it took.
_REST_FACTOR = 20


async def keep_house(files: FileStore, models: Iterable[Views], control: Control) -> None:
    chores: list[tuple[Callable[[float], None], float]] = [
        (files.delete_partial_files, _ABANDONED_S),
        (files.delete_job_files, JOB_RETENTION_S),
        (Snapshots(files).delete, JOB_RETENTION_S),
        (Uploads(files).delete_expired, 0),
        (BatchArchive(files).delete_expired, 0),
    ]
    async with asyncio.TaskGroup() as tasks:
        for views in models:
            tasks.create_task(_keep_snapshotting(files, views, False, lambda: True))
            # With one partition, a worker takes it up only as it starts.
            tasks.create_task(
                _keep_snapshotting(files, views, True, lambda: control.layout.count > 1)
            )
        while True:
            for delete, age_s in chores:
                try:
                    await asyncio.to_thread(delete, time.time() - age_s)
                except WrongStore:
                    pass  # It may be another deployment's.
                except OSError as error:
                    logger.warning("cannot delete old files from the file store: %s", error)
            await asyncio.sleep(3600)


async def _keep_snapshotting(
    files: FileStore, views: Views, only_unfinished: bool, is_wanted: Callable[[], bool]
) -> None:
    snapshots, pause_s = Snapshots(files), _LOOK_EVERY_S
    covered: WeakKeyDictionary[JobView, int] = WeakKeyDictionary()
    while True:
        await asyncio.sleep(pause_s * random.uniform(1, 1.2))
        began, has_written = time.monotonic(), False
        for view in list(views.followed.values()) if is_wanted() and not files.is_wrong else ():
            folded = view.events_saved
            since = view.log_time - HORIZON_S if only_unfinished else None
            if folded - covered.get(view, 0) >= _SNAPSHOT_AFTER_EVENTS and await asyncio.to_thread(
                _write_unless_fresh, snapshots, view, pause_s, since
            ):
                covered[view], has_written = folded, True
        if has_written:
            pause_s = max(_LOOK_EVERY_S, _REST_FACTOR * (time.monotonic() - began))


def _write_unless_fresh(
    snapshots: Snapshots, view: JobView, fresh_s: float, ids_since: float | None
) -> bool:
    """Another replica may just have written one."""
    name = view.file.topic_id if ids_since is None else unfinished_of(view.file.topic_id)
    try:
        latest = snapshots.newest_first(name)[:1]
    except OSError:
        latest = []
    if latest and 0 <= time.time() - latest[0].made_at < fresh_s:
        return False
    snapshots.write(view.file, ids_since)
    return True
