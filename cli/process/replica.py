"""Wires an API replica: its parts, its routes and its background work."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from ...api.app import create_app
from ...api.housekeeping import keep_house
from ...api.http.admins import Admins
from ...api.http.auth import Auth
from ...api.http.incoming import Bodies
from ...api.http.open_requests import OpenRequests, RequestLimits
from ...api.http.priority import PriorityHeader
from ...api.http.sites import TrustedSites
from ...api.http.turns import LoopTurns, RequestThreads, Threads
from ...api.jobs.catalog import Catalog
from ...api.jobs.describer import Describer
from ...api.jobs.intake import Intake
from ...api.jobs.lookup import Jobs
from ...api.jobs.preparer import Preparer
from ...api.jobs.replies import Replies
from ...api.jobs.results import Results
from ...api.jobs.stored import Stored
from ...api.jobs.submitter import Submitter
from ...api.jobs.sweeper import Sweeper
from ...api.jobs.ticket_writer import TicketWriter
from ...api.jobs.watchers import Watchers
from ...api.openapi import complete_document
from ...api.own_topics.relays import Relays
from ...api.partitions.directory import Directory
from ...api.partitions.local import Local
from ...api.partitions.mirrors import Mirrors
from ...api.partitions.overview import Overview, SharingRole
from ...api.partitions.peer_server import PeerServer
from ...api.partitions.peers import Peers
from ...api.routes.admin import add_admin_job_routes, add_dead_letter_routes
from ...api.routes.controls import add_control_routes
from ...api.routes.dashboard import add_dashboard_routes
from ...api.routes.inference import add_inference_routes, add_model_routes
from ...api.routes.jobs import add_job_routes
from ...api.routes.keys import add_audit_routes, add_key_routes
from ...api.routes.partitions import add_partition_routes
from ...api.routes.policy import PolicyEditor, add_policy_routes
from ...api.routes.status import add_probe_routes, add_status_routes
from ...api.routes.tenants import add_tenant_routes
from ...api.routes.timeline import add_timeline_routes
from ...api.routes.tokens import add_render_routes, add_token_routes
from ...api.routes.usage import add_usage_routes
from ...api.usage.book import UsageBook
from ...api.usage.budgets import Budgets
from ...api.webhooks import WebhookSender
from ...batches.deadlines import DeadlineKeeper
from ...batches.feeder import Feeder
from ...batches.file_routes import add_file_routes
from ...batches.registry import Batches
from ...batches.reports.answers import Answers
from ...batches.reports.registry import ReportRegistry
from ...batches.reports.routes import add_report_routes
from ...batches.reports.stored import ReportFiles
from ...batches.reports.trials import Trials
from ...batches.reports.workspaces import Workspaces
from ...batches.routes import add_admin_batch_routes, add_batch_routes
from ...batches.rows import BatchRows
from ...broker.backends.kafka_access import KafkaAccess
from ...broker.following import Role
from ...core.batches.planner import Planner
from ...core.folds.progress import Progress
from ...core.queue import JobQueue
from ...protocols.settings import RenderFlags
from ...schemas import wire
from ...schemas.jobs import JobState
from ...schemas.partitions import Peer
from ...store.batch_archive import BatchArchive
from ...store.files import FileStore
from ...store.views import Listeners
from ...telemetry.activity import SAMPLE_EVERY_S, Activity
from ...telemetry.job_log import is_logged, log_ending
from ...telemetry.metrics import Metrics, ReplicaState
from ...text.model import Model
from .http_server import Listener
from .log_parts import LogParts


class Replica:
    def __init__(
        self,
        log: LogParts,
        models: list[Model],
        files: FileStore,
        render_flags: RenderFlags,
        limits: RequestLimits,
        max_body_bytes: int,
        open_to: TrustedSites | None,
        kafka: KafkaAccess | None,
        for_peers: Listener | None = None,
    ) -> None:
        self._log, self._models, self._files, self._for_peers = log, models, files, for_peers
        self.queues = {name: JobQueue() for name in log.views}
        self.auth = Auth(log.control, log.events.status, open_to)
        self.usage = UsageBook(log.views, files, log.events.status)
        self._activity = {name: Activity() for name in log.views}
        self._metrics = Metrics(log.views)
        self._catalog = Catalog(models, log.membership.roster, log.control, render_flags)
        self._budgets = Budgets(self.usage, log.control)
        self._threads = RequestThreads()
        self._bodies = Bodies(max_body_bytes, self._threads)
        self._open_requests, self._priority = OpenRequests(limits), PriorityHeader(log.control)
        self._wire_reading()
        self._wire_submitting(kafka)
        self._rows: dict[str, BatchRows] = {}
        self._deadlines: dict[str, DeadlineKeeper] = {}
        self._background = [self.sweeper.run, self._relays.run, self._intake.run]
        for model in models:
            self._follow(model, max_body_bytes)
        self.app = create_app(self._open_requests)
        self._add_routes()

    @asynccontextmanager
    async def among_peers(self) -> AsyncIterator[None]:
        """Shares the partitions with peers, if it has a `--peer-address`. Enter before the log."""
        log, directory = self._log, self._directory
        async with AsyncExitStack() as stack:
            if self._for_peers and directory.peers and self._mirrors:
                server = PeerServer(directory.local, self.watchers, self._metrics)
                log.membership.peer = Peer(self._for_peers.url, server.token)
                await stack.enter_async_context(server.serving(self._for_peers.socket))
                stack.push_async_callback(directory.peers.close)
                stack.push_async_callback(self._mirrors.close)
            yield

    async def run(self) -> None:
        """Opens the replica to clients and does its background work, once the log is read."""
        log, self.auth.not_ready = self._log, None
        log.membership.renders_for = {each.name: each.fingerprint for each in self._models}
        self.overview.tend()
        async with asyncio.TaskGroup() as tasks:
            for run in (
                *self._background,
                log.events.watch_lag,
                self.usage.run,
                self._keep_history,
            ):
                tasks.create_task(run())
            tasks.create_task(log.copy.run(log.control))
            await keep_house(self._files, log.views.values(), log.control)

    def _wire_reading(self) -> None:
        """Makes the parts that find jobs and answer for them."""
        log, queues, readers, turns = self._log, self.queues, Threads(4, "read"), LoopTurns()
        views, events, control, member = log.views, log.events, log.control, log.membership
        peers = Peers(member.id, member.roster) if self._for_peers else None
        local = Local(views, queues, events, readers, turns)
        self._directory = Directory(local, peers, events, control)
        self.overview = Overview(views, queues, member, control, events.status)
        self._mirrors = peers and Mirrors(views, peers, lambda id: self.watchers.wake(id))
        self.watchers = Watchers(self._mirrors and self._mirrors.holding)
        self.sweeper = Sweeper(queues, views, events, control, member.roster)
        self._jobs = Jobs(self._catalog.models, self._directory, events.status)
        self._results = Results(log.tickets, self._files, readers)
        self._describer = Describer(
            queues=queues,
            activity=self._activity,
            views=views,
            control=control,
            roster=member.roster,
            status=events.status,
        )
        self._replies = Replies(self._results, self._describer, self.watchers, self.sweeper, turns)
        self._stored = Stored(self._jobs, self._results, self._replies)

    def _wire_submitting(self, kafka: KafkaAccess | None) -> None:
        """Makes the parts that take new jobs, from clients and from tenants' own topics."""
        log, status, member = self._log, self._log.events.status, self._log.membership
        self._preparer = Preparer(self._catalog, self._threads, self._stored)
        self._writer = TicketWriter(log.tickets, self._files, log.control, status, member.id)
        self._intake = Intake(
            queues=self.queues,
            views=log.views,
            events=log.events,
            directory=self._directory,
            overview=self.overview,
            control=log.control,
            writer=self._writer,
            sweeper=self.sweeper,
            metrics=self._metrics,
            budgets=self._budgets,
        )
        self._submitter = Submitter(
            bodies=self._bodies,
            priority=self._priority,
            threads=self._threads,
            preparer=self._preparer,
            intake=self._intake,
            jobs=self._jobs,
            results=self._results,
            status=status,
        )
        self._relays = Relays(
            access=kafka,
            names=log.client.topics,
            views=log.views,
            events=log.events,
            control=log.control,
            roster=member.roster,
            submitter=self._submitter,
            jobs=self._jobs,
            replies=self._replies,
        )

    def _follow(self, model: Model, max_body_bytes: int) -> None:
        """Makes one model's parts for batches and webhooks, and listens to its fold."""
        log, name, roster = self._log, model.name, self._log.membership.roster
        views, events, control = log.views[name], log.events, log.control
        self._rows[name] = BatchRows(
            model=model,
            views=views,
            directory=self._directory,
            backlog=self.queues[name].backlog,
            events=events,
            catalog=self._catalog,
            control=control,
            budgets=self._budgets,
            threads=self._threads,
            preparer=self._preparer,
            writer=self._writer,
            results=self._results,
        )
        feeder = Feeder(
            model=name,
            views=views,
            files=self._files,
            rows=self._rows[name],
            events=events,
            control=control,
            roster=roster,
            max_body_bytes=max_body_bytes,
        )
        planner = Planner(self.queues[name])
        deadlines = self._deadlines[name] = DeadlineKeeper(
            model=name,
            views=views,
            queue=self.queues[name],
            planner=planner,
            events=events,
            control=control,
            roster=roster,
            rate_limits=self._intake.rate_limits,
            is_ours=feeder.is_ours,
        )
        webhooks = WebhookSender(name, views, events, control, roster)
        self._background += (feeder.run, deadlines.run, webhooks.run)
        of_jobs = (partial(self._on_job, name), self._relays.observe, self._budgets.observe)
        of_output = (partial(self._on_output, name), planner.on_output)
        listeners = Listeners((*of_jobs, planner.observe), of_output, [feeder.on_change])
        log.follow(name, SharingRole() if self._for_peers else Role(), listeners)

    def _add_routes(self) -> None:
        app, log, auth, bodies, files = self.app, self._log, self.auth, self._bodies, self._files
        catalog, jobs, replies, describer = (
            self._catalog,
            self._jobs,
            self._replies,
            self._describer,
        )
        submitter, control, member = self._submitter, log.control, log.membership
        admins = Admins(auth, bodies, log.events.status, control)
        peers = self._directory.peers
        batches = Batches(
            views=log.views,
            directory=self._directory,
            events=log.events,
            catalog=catalog,
            budgets=self._budgets,
            archive=BatchArchive(files),
            deadlines=self._deadlines,
            abandon=self.sweeper.abandon_batch,
        )
        # Routes are tried in this order, so the busiest come first.
        add_inference_routes(app, auth, submitter, replies, self._stored)
        add_job_routes(app, auth, submitter, jobs, replies, self.watchers)
        add_model_routes(app, auth, catalog)
        add_render_routes(app, auth, bodies, catalog, submitter, self._preparer)
        add_token_routes(app, auth, bodies, catalog, self._threads)
        add_file_routes(app, auth, files, self._threads)
        add_batch_routes(app, auth, bodies, batches, catalog, self._rows, files)
        add_report_routes(app, auth, bodies, self._report_registry(batches))
        add_probe_routes(app, auth, log.events.status, log.views.values())
        totals = peers and peers.totals
        add_status_routes(app, auth, catalog, describer, self._metrics, self._state, totals)
        editor = PolicyEditor(admins, self._relays.objection, self.sweeper.tend_queues)
        add_policy_routes(app, editor)
        add_tenant_routes(app, editor, self._budgets)
        add_dead_letter_routes(app, admins, jobs, submitter, replies)
        add_control_routes(app, admins, control, member, describer, files, log.copy)
        add_partition_routes(app, admins, log.client, member.roster, list(log.views))
        add_admin_job_routes(app, auth, admins, catalog, jobs, describer)
        add_timeline_routes(app, auth, jobs, describer, self._results)
        add_admin_batch_routes(app, admins, batches)
        add_key_routes(app, admins, control)
        add_audit_routes(app, admins, control)
        add_usage_routes(app, auth, self.usage, self._budgets, log.events, control)
        add_dashboard_routes(app)
        complete_document(app)

    def _report_registry(self, batches: Batches) -> ReportRegistry:
        stored, workspaces = ReportFiles(self._files), Workspaces()
        trials = Trials(
            stored=stored,
            workspaces=workspaces,
            catalog=self._catalog,
            bodies=self._bodies,
            preparer=self._preparer,
            intake=self._intake,
            replies=self._replies,
        )
        answers = Answers(stored, batches, self._rows, workspaces)
        return ReportRegistry(stored, workspaces, batches, trials, answers)

    def _state(self) -> ReplicaState:
        status = self._log.events.status
        return ReplicaState(
            now=status.now(),
            is_connected=status.connected,
            limits=self._log.control.policy.queue,
            lag_s=status.lag.seconds,
            has_store=not self._files.is_wrong,
            open_requests=self._open_requests.count,
            ignored_priority_headers=self._priority.ignored,
        )

    async def _keep_history(self) -> None:
        while True:
            for name, queue in self.queues.items():
                now, lanes = self._log.events.status.now(), self._describer.queue(name).lanes
                self._activity[name].sample(now, lanes, queue.elsewhere.seen)
            await asyncio.sleep(SAMPLE_EVERY_S)

    def _on_job(self, model: str, job: JobState, event: wire.Event | None) -> None:
        log, queue, partition = self._log, self.queues[model], job.spec.partition
        self.watchers.wake(job.id)
        queue.observe(job, event, log.control.policy)
        if event is None:
            return
        if self.overview.counts(model, partition):
            self._metrics.observe(model, job, event)
        queue.demand.observe(job, event, log.events.status.now())
        if job.ended:
            self._intake.on_end(job)
            if is_logged(job) and log.membership.roster.is_in_charge(model, partition, job.id):
                log_ending(job)

    def _on_output(self, model: str, progress: Progress) -> None:
        queue = self.queues[model]
        for job_id in progress.jobs:
            self.watchers.wake(job_id)
        if self.overview.counts(model, next(iter(progress.jobs.values())).spec.partition):
            self._metrics.on_output(model, progress)
        self._activity[model].on_output(progress, self._log.events.status.now(), queue.rules)
        queue.demand.on_output(progress)
