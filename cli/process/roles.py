"""Wires the parts into an API replica, a worker, or both, and takes them down in order."""

import asyncio
import json
import logging
import shlex
import signal
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from ...api.http.auth import Auth
from ...api.http.open_requests import RequestLimits
from ...api.http.sites import TrustedSites
from ...api.lost_keys import LOST_KEYS, missing_changes
from ...api.store_identity import claim_if_first, watch_store
from ...broker.topics import Topics
from ...broker.waiting import patiently
from ...consumers.offsets import OffsetCommitter
from ...consumers.worker import Worker
from ...engine.interface import Engine, EngineSettings
from ...engine.process.client import start_engine
from ...engine.upstream.handshake import Upstream
from ...engine.upstream.start import start_upstream
from ...protocols.settings import RenderFlags
from ...schemas.errors import BrokerUnavailable, FatalError, StartOver
from ...store.views import Listeners
from ...telemetry import traces
from ...text.model import Model
from ...text.replies.check import check_formats
from ..settings import Common, Http
from ..siblings import WorkerRank, sibling
from .http_server import HttpServer
from .log_parts import LogParts
from .models import engines_for
from .parts import Parts
from .probes import serve_probes
from .replica import Replica

logger = logging.getLogger("fairlane")

# On shutdown, how long requests that are under way get to finish.
_GRACE_S = 3.0
_USAGE_PATIENCE_S = 30.0
_LOOK_FOR_KEYS_EVERY_S = 2.0


def _upstream(common: Common, url: str, model: Model) -> Upstream:
    source = common.model[(common.served_model_name or common.model).index(model.name)]
    is_chat_mode = common.upstream_mode == "chat"
    return Upstream(
        url,
        common.upstream_api_key,
        (model.name, source),
        model,
        is_chat_mode,
        common.upstream_kind,
    )


class Process:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._stack = AsyncExitStack()
        self._workers: list[Worker] = []
        self._was_told_to_stop = False
        self._outcome: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def run(
        self, http: Http | None, engine: EngineSettings | None, place: WorkerRank
    ) -> None:
        """Runs the process until a signal comes or a part fails.

        It raises `StartOver` only if no signal has come, even while it was shutting down for that.
        """
        loop, signals = asyncio.get_running_loop(), (signal.SIGINT, signal.SIGTERM)
        for number in signals:
            loop.add_signal_handler(number, self._stop)
        try:
            await self._run(http, engine, place)
        except StartOver:
            # From here until the restart, a signal ends the process by itself.
            for number in signals:
                loop.remove_signal_handler(number)
            if not self._was_told_to_stop:
                raise

    async def _run(
        self, http: Http | None, engine: EngineSettings | None, place: WorkerRank
    ) -> None:
        async with self._stack:
            self._stack.callback(self._parts.log.close)
            if endpoint := self._parts.common.otlp_traces_endpoint:
                self._stack.callback(traces.export_to(endpoint))
            if probes := self._parts.probes:
                await self._stack.enter_async_context(serve_probes(probes, self._is_ready))
            starting = self._watch(self._start(http, engine, place))
            try:
                await self._outcome
            except StartOver:
                # A store in the data directory may have been deleted with it, but not unmounted.
                if not self._parts.common.files_url:
                    with suppress(OSError):
                        self._parts.files.mark_again()
                raise
            finally:
                await _cancel(starting)

    async def _start(
        self, http: Http | None, engine: EngineSettings | None, place: WorkerRank
    ) -> None:
        for rank in range(1, 1 if place.rank else place.size):
            await self._start_sibling(replace(place, rank=rank))
        log = None
        engines = engines_for(self._parts.models, place.share_of(engine)) if engine else ()
        for model, settings in engines:
            log = await self._start_worker(model, settings)
        if http:
            await self._start_api(http)
        elif log:
            await self._finish_start_up(log)
        self._spawn(watch_store(self._parts.files))

    def _is_ready(self) -> bool:
        return sum(each.is_ready for each in self._workers) == len(self._parts.models)

    async def _start_sibling(self, place: WorkerRank) -> None:
        process = await self._stack.enter_async_context(sibling(place))

        async def outlive() -> None:
            # A worker that was told to stop ends with 0, and the others go on.
            if status := await process.wait():
                raise FatalError(f"worker {place.rank + 1} of {place.size} ended with {status}")

        self._spawn(outlive())

    async def _start_worker(self, model: Model, settings: EngineSettings) -> LogParts:
        logger.info("loading %s", model.name)
        common = self._parts.common
        engine: Engine = await self._stack.enter_async_context(
            start_upstream(_upstream(common, common.upstream, model), settings)
            if common.upstream
            else start_engine(settings)
        )
        log, files = self._log_parts("worker", [model]), self._parts.files
        views = log.views[model.name]
        worker = Worker(
            model=model,
            engine=engine,
            views=views,
            events=log.events,
            membership=log.membership,
            control=log.control,
            tickets=log.tickets,
            files=files,
        )
        self._workers.append(worker)
        offsets = OffsetCommitter(self._parts.log, log.client.topics, model.name, views)
        listeners = Listeners((worker.observe, offsets.observe), (worker.on_output,), batches=())
        log.follow(model.name, worker.role, listeners)
        self._join(log)
        self._spawn(worker.run())
        self._stack.push_async_callback(worker.hand_back)
        await log.client.status.caught_up.wait()
        self._spawn(offsets.run())
        limits = engine.limits
        room = f"a KV cache of {limits.kv_tokens}"
        logger.info(
            "%s is ready: %s; %d slots, %s tokens",
            *(log.membership.id, limits.description, limits.max_num_seqs),
            f"inputs of up to {limits.max_model_len}" if model.pooling else room,
        )
        return log

    async def _start_api(self, http: Http) -> None:
        parts, listener = self._parts, self._parts.listener
        assert listener is not None
        models = [model for model, _ in parts.models]
        log = self._log_parts("api", models)
        render_flags = RenderFlags(
            max_logprobs=http.max_logprobs,
            max_logprob_values=http.max_logprob_values,
            upstream=bool(parts.common.upstream),
            relays_chat=parts.common.upstream_mode == "chat",
            reasoning_parser=http.reasoning_parser,
            tool_call_parser=http.tool_call_parser,
            allowed_media_domains=http.allowed_media_domains,
        )
        for model in (
            () if render_flags.relays_chat else (each for each in models if not each.pooling)
        ):
            check_formats(model, render_flags.reasoning_parser, render_flags.tool_call_parser)
        may_be_open = listener.is_loopback or http.allow_open
        sites = TrustedSites((*http.allowed_hosts, http.host), http.allowed_origins)
        # One tenant may hold half, which must be room for any body.
        buffered = max(http.max_buffered_bytes, 2 * http.max_body_bytes)
        limits = RequestLimits(http.max_connections, buffered, http.body_timeout_s)
        replica = Replica(
            log,
            models,
            parts.files,
            render_flags,
            limits,
            http.max_body_bytes,
            sites if may_be_open else None,
            parts.kafka,
            parts.peers,
        )
        await self._stack.enter_async_context(replica.among_peers())
        self._join(log, replica.overview.tend)
        server = HttpServer(replica.app, listener, http.allowed_origins, http.root_path)
        self._stack.push_async_callback(_drain, server, replica)
        await self._finish_start_up(log, replica.auth, http.accept_lost_keys)
        if not (log.control.policy.tenants or may_be_open):
            raise FatalError(
                f"--host {http.host} would let anyone in, since there are no keys; "
                "add tenants with --config, or pass --allow-open"
            )
        try:
            claim = (log.control, log.membership.roster, parts.files, log.views.values())
            await patiently(log.control.begin)
            await patiently(lambda: claim_if_first(*claim))
        except OSError as error:
            raise FatalError(f"cannot use --files-url: {error}") from error
        # Budgets must know the month's usage before the first job comes.
        with suppress(OSError):
            await asyncio.wait_for(replica.usage.sync(), _USAGE_PATIENCE_S)
        self._spawn(replica.run())
        if parts.common.log_format == "json":
            logger.info("Fairlane is ready on %s", listener.url)
        else:
            has_keys = bool(log.control.policy.tenants)
            print(_welcome(listener.url, models[0], render_flags.relays_chat, has_keys), flush=True)

    async def _finish_start_up(
        self, log: LogParts, auth: Auth | None = None, accepts_lost_keys: bool = False
    ) -> None:
        """Checks the keys and publishes `--config`. It waits here while keys are lost."""
        await log.client.status.caught_up.wait()
        control, policy_file = log.control, self._parts.policy_file
        count_missing = partial(missing_changes, control, log.copy, log.views.values())
        if (missing := await patiently(count_missing)) and not accepts_lost_keys:
            logger.error(LOST_KEYS)
            if auth:
                auth.not_ready = LOST_KEYS
            while missing:
                await asyncio.sleep(_LOOK_FOR_KEYS_EVERY_S)
                with suppress(BrokerUnavailable):
                    await log.copy.restore(control)
                    missing = await count_missing()
        if policy_file:
            await patiently(lambda: policy_file.publish_if_edited(control))
            self._spawn(policy_file.watch(control))
        if missing:
            # Other processes go on once the log has caught up with their high-water marks.
            await patiently(partial(control.begin, control.revision + missing))
            await control.audit(None, None, "keys.accept_lost", {"changes": missing})
            logger.warning("going on without the lost keys; now remove --accept-lost-keys")

    def _log_parts(self, role: str, models: list[Model]) -> LogParts:
        parts, topics = self._parts, Topics(self._parts.common.topic_prefix)
        lease_s, data_dir = parts.common.lease_s, parts.common.data_dir
        names = [model.name for model in models]
        log = LogParts(parts.log, topics, role, lease_s, names, parts.files, data_dir)
        self._stack.callback(log.close)
        return log

    def _join(self, log: LogParts, *each_second: Callable[[], None]) -> None:
        self._spawn(log.run(self._parts.common.partitions, each_second))
        self._stack.push_async_callback(log.membership.leave)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._stack.push_async_callback(_cancel, self._watch(work))

    def _watch(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def ended(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()):
                self._end(error)

        task = asyncio.create_task(work)
        task.add_done_callback(ended)
        return task

    def _stop(self) -> None:
        self._was_told_to_stop = True
        self._end(None)

    def _end(self, error: BaseException | None) -> None:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, BrokerUnavailable):
            error = FatalError(f"the broker is unavailable: {error}")
        if self._outcome.done():
            return
        if error:
            self._outcome.set_exception(error)
        else:
            self._outcome.set_result(None)


async def _cancel(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.wait([task])


async def _drain(server: HttpServer, replica: Replica) -> None:
    server.should_exit = True
    await asyncio.wait([server.task], timeout=_GRACE_S)
    replica.watchers.close()
    await server.task
    await replica.sweeper.sweep()
    # The job view has it too, but may not be on a disk that lasts.
    with suppress(OSError):
        await asyncio.wait_for(replica.usage.sync(), _GRACE_S)


def _welcome(url: str, model: Model, relays_chat: bool, needs_key: bool) -> str:
    limit = {} if model.pooling else {"max_tokens": 64}
    if model.task == "embed":
        path, body = "embeddings", {"input": "Hello!"}
    elif model.task == "score":
        path, body = "rerank", {"query": "A pet", "documents": ["A car", "A cat"]}
    elif model.template or relays_chat:
        path, body = "chat/completions", {"messages": [{"role": "user", "content": "Hello!"}]}
    else:
        path, body = "completions", {"prompt": "Once upon a time"}
    request = shlex.quote(json.dumps({"model": model.name, **body, **limit}))
    key = ' -H "Authorization: Bearer $KEY"' if needs_key else ""
    return (
        f"Fairlane is ready on {url} (the dashboard; routes at /docs). Try:\n\n"
        f"  curl {url}/v1/{path}{key} -H 'Content-Type: application/json' \\\n    -d {request}\n"
    )
