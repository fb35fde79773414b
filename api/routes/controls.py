"""An admin's controls: pause a lane, drain a worker, or adopt a file store."""

import asyncio
import logging
from typing import Any, Literal

from fastapi import FastAPI, Request

from ...broker.control import Control
from ...broker.membership import Membership
from ...core.control.control_state import STORE_KEY
from ...schemas.bodies.replies import LaneSwitch, WorkerReport
from ...schemas.errors import Refusal
from ...schemas.lanes import Lane
from ...store.files import FileStore
from ..control_copy import ControlCopy
from ..http.admins import Admins
from ..jobs.describer import Describer
from ..store_errors import in_store
from ..store_identity import require_no_rival

logger = logging.getLogger("fairlane.api")

_CONFIRM_S = 5.0


def add_control_routes(
    app: FastAPI,
    admins: Admins,
    control: Control,
    member: Membership,
    describer: Describer,
    files: FileStore,
    copy: ControlCopy,
) -> None:
    tags: list[Any] = ["Operating"]

    @app.post("/admin/lanes/{lane}/{action}", tags=tags)
    async def switch_lane(
        request: Request, lane: Lane, action: Literal["pause", "resume"]
    ) -> LaneSwitch:
        """No job starts in a paused lane. Jobs are still accepted, run on, and expire."""
        admin, _ = await admins.read_post(request)
        await admins.audit(request, f"lane.{action}", lane=lane)
        await control.set_paused(lane, action == "pause")
        logger.warning("%s: %s the %s lane", admin, action, lane)
        return LaneSwitch(lane=lane, paused=lane in control.paused)

    @app.post("/admin/workers/{worker_id}/{action}", tags=tags)
    async def switch_worker(
        request: Request, worker_id: str, action: Literal["drain", "resume"]
    ) -> WorkerReport:
        """A draining worker finishes its jobs, takes no more, and stays up."""
        admin, _ = await admins.read_post(request)
        if describer.worker(worker_id) is None:
            raise Refusal(404, "worker_not_found", "There is no such live worker.")
        await admins.audit(request, f"worker.{action}", id=worker_id)
        await member.beat({worker_id: (drain := action == "drain")})
        logger.warning("%s: %s %s", admin, action, worker_id)
        for _ in range(int(_CONFIRM_S * 10)):
            if (report := describer.worker(worker_id)) and report.draining == drain:
                return report
            await asyncio.sleep(0.1)
        raise Refusal(504, "worker_silent", "The worker has not confirmed it; it may yet do so.")

    @app.post("/admin/files/adopt", tags=tags)
    async def adopt_files(request: Request) -> dict[str, bool]:
        """Make this replica's file store the deployment's, in place of one that is lost."""
        admin, _ = await admins.read_post(request)
        require_no_rival(member, files)
        await admins.audit(request, "files.adopt", replica=member.id)
        await in_store(files.mark)
        await control.set(STORE_KEY, files.marker)
        await copy.begin_again(control)
        logger.warning("%s: adopt the file store of %s", admin, member.id)
        return {"adopted": True}
