"""Prometheus metrics. They come from the fold, so each replica reports the whole deployment."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate
from typing import Any, NamedTuple

import prometheus_client
from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from ..core.folds.progress import Progress
from ..schemas import wire
from ..schemas.batches import BatchState
from ..schemas.bodies.replies import ModelReport
from ..schemas.jobs import JobState, Status
from ..schemas.lanes import Lane
from ..schemas.policy import Caller, Queue

CONTENT_TYPE = prometheus_client.CONTENT_TYPE_LATEST

_LANE = ("model_name", "lane")
_TENANT = ("model_name", "tenant")
_ENGINE = ("model_name", "engine")
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800, 7200, 43200)
_TOKEN_SECONDS = (0.005, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.2, 0.5, 1, 2.5, 10)
_TOKENS = (1, 5, 20, 50, 100, 200, 500, 1000, 2000, 5000, 10_000, 50_000, 200_000)

_HISTOGRAMS = {
    "vllm:request_queue_time_seconds": ("From acceptance to the first start.", _SECONDS),
    "vllm:time_to_first_token_seconds": ("From acceptance to the first token.", _SECONDS),
    "vllm:request_prefill_time_seconds": ("From the first start to the first token.", _SECONDS),
    "vllm:request_decode_time_seconds": ("From the first token to completion.", _SECONDS),
    "vllm:request_inference_time_seconds": ("From the first start to completion.", _SECONDS),
    "vllm:e2e_request_latency_seconds": ("From acceptance to completion.", _SECONDS),
    "vllm:request_time_per_output_token_seconds": ("After the first token.", _TOKEN_SECONDS),
    "vllm:request_prompt_tokens": ("Of completed jobs.", _TOKENS),
    "vllm:request_generation_tokens": ("Of completed jobs.", _TOKENS),
}
_COUNTERS = {
    "vllm:prompt_tokens": ("Prompt tokens, cached ones included.", _LANE),
    "vllm:generation_tokens": ("Output tokens.", _LANE),
    "vllm:prefix_cache_queries": ("Prompt tokens that were looked up.", _LANE),
    "vllm:prefix_cache_hits": ("Prompt tokens that were found.", _LANE),
    "vllm:request_success": ("Choices that ended.", (*_LANE, "finished_reason")),
    "fairlane_jobs_accepted": ("Jobs accepted.", _LANE),
    "fairlane_jobs_ended": ("Jobs by outcome and error code.", (*_LANE, "status", "code")),
    "fairlane_takeovers": ("Starts after a job's first.", _LANE),
    "fairlane_refusals": ("Jobs that this replica turned away.", (*_LANE, "reason")),
    "fairlane_tenant_jobs": ("Jobs accepted.", _TENANT),
    "fairlane_tenant_prompt_tokens": ("Prompt tokens, cached ones included.", _TENANT),
    "fairlane_tenant_cached_tokens": ("Prompt tokens from the prefix cache.", _TENANT),
    "fairlane_tenant_generation_tokens": ("Output tokens.", _TENANT),
}
# With the field of the lane's report, or the worker's, that each shows.
_LANE_GAUGES = {
    "vllm:num_requests_waiting": ("Jobs that wait.", "depth"),
    "vllm:num_requests_running": ("Jobs that a worker holds.", "running"),
    "fairlane_queue_depth": ("Jobs that wait.", "depth"),
    "fairlane_oldest_wait_seconds": ("The age of the oldest waiting job.", "oldest_wait_s"),
    "fairlane_queued_tokens": ("Prompt tokens of waiting jobs.", "queued_tokens"),
    "fairlane_configured_share": ("The lane's part of the weights.", "configured_share"),
    "fairlane_achieved_share": ("Its part of the last minute's work.", "achieved_share"),
    "fairlane_lane_paused": ("1 while the lane is paused.", "paused"),
}
_WORKER_GAUGES = {
    "vllm:kv_cache_usage_perc": ("The part of the KV cache in use, 0 to 1.", "kv_cache_usage"),
    "fairlane_worker_slots": ("Sequences that it can run at once.", "slots"),
    "fairlane_worker_jobs": ("Jobs that it holds.", "running"),
}
# Series that exist from the start, so that `increase` sees their first event.
_OUTCOMES = [
    *(("completed", ""), ("cancelled", "cancelled"), ("expired", "ttl_expired")),
    *(("expired", "timed_out"), ("failed", "shed"), ("failed", "dead_letter")),
]

# Each is a replica's own, and not the deployment's.
_OWN = "fairlane_refusals"
_SUM = "sum"
_PEERS_REMEMBERED = 1000

# What one replica has counted: a sample's name and its labels' values, and its value.
Totals = list[tuple[tuple[str, ...], float]]


class ReplicaState(NamedTuple):
    now: float
    is_connected: bool
    limits: Queue
    lag_s: float
    has_store: bool
    open_requests: int
    ignored_priority_headers: int


class Metrics:
    def __init__(self, models: Iterable[str]) -> None:
        # Plain counts, since some are raised for every token. After its labels, a histogram's key
        # has `_SUM` or the number of a bucket.
        self._counts: dict[str, dict[tuple[str, ...], float]] = defaultdict(
            lambda: defaultdict(int)
        )
        self._models = set(models)
        # What peers have counted in the partitions that they speak for, and each one's last word.
        self._of_peers: dict[str, dict[tuple[str, ...], float]] = defaultdict(dict)
        self._last_heard: dict[str, dict[tuple[str, ...], float]] = {}
        for lane in ((model, each.value) for model in self._models for each in Lane):
            for name in (name for name, (_, labels) in _COUNTERS.items() if labels == _LANE):
                self._counts[name][lane] = 0
            self._counts["fairlane_refusals"][*lane, "capacity"] = 0
            for outcome in _OUTCOMES:
                self._counts["fairlane_jobs_ended"][*lane, *outcome] = 0

    def refuse(self, model: str, lane: Lane, reason: str) -> None:
        self._counts["fairlane_refusals"][model, lane.value, reason] += 1

    def observe(self, model: str, job: JobState, event: wire.Event | None) -> None:
        counts, spec = self._counts, job.spec
        lane, tenant = (model, spec.lane.value), (model, spec.tenant)
        if isinstance(event, wire.Accepted):
            counts["fairlane_jobs_accepted"][lane] += 1
            counts["fairlane_tenant_jobs"][tenant] += 1
        elif isinstance(event, wire.Started):
            counts["fairlane_takeovers"][lane] += job.attempt > 1
            if job.attempt == 1:
                self._measure(lane, "request_queue_time", job.waits_since, job.started_at)
        elif job.ended:
            self._ended(lane, tenant, job)

    def on_output(self, model: str, progress: Progress) -> None:
        counts = self._counts
        for (of_lane, tenant), tokens in progress.tokens.items():
            lane = (model, of_lane.value)
            counts["vllm:generation_tokens"][lane] += tokens.output
            counts["fairlane_tenant_generation_tokens"][model, tenant] += tokens.output
            counts["vllm:prompt_tokens"][lane] += tokens.prompt + tokens.pooled
            counts["vllm:prefix_cache_queries"][lane] += tokens.prompt
            counts["vllm:prefix_cache_hits"][lane] += tokens.cached
        for job in progress.begun:
            lane = (model, job.spec.lane.value)
            self._measure(lane, "time_to_first_token", job.waits_since, job.began_at)
            self._measure(lane, "request_prefill_time", job.started_at, job.began_at)

    def totals(self) -> Totals:
        return [
            ((name, *labels), count)
            for name, counts in self._counts.items()
            for labels, count in counts.items()
            if name != _OWN
        ]

    def absorb(self, peers: Mapping[str, Totals]) -> None:
        """Adds the growth in peers' totals, so that no counter falls when a peer has gone."""
        for peer, totals in peers.items():
            last = self._last_heard[peer] = self._last_heard.pop(peer, {})
            for key, value in totals:
                if key[1] in self._models and (growth := value - last.get(key, 0)) > 0:
                    sums, last[key] = self._of_peers[key[0]], value
                    sums[key[1:]] = sums.get(key[1:], 0) + growth
        while len(self._last_heard) > _PEERS_REMEMBERED:
            del self._last_heard[next(iter(self._last_heard))]

    def exposition(
        self,
        reports: list[ModelReport],
        batches: Mapping[str, Iterable[BatchState]],
        replica: ReplicaState,
        caller: Caller,
    ) -> bytes:
        """Prometheus's text for the models in `reports`. Only an admin sees other tenants."""
        tenant = None if caller.settings.admin else caller.tenant
        families = [*self._counters(tenant), *self._histograms(), *_gauges(reports, replica)]
        families.append(_slack(batches, replica.now, caller))
        shown = {None, *(each.model for each in reports)}
        for family in families:
            family.samples = [s for s in family.samples if s.labels.get("model_name") in shown]
        families += prometheus_client.PROCESS_COLLECTOR.collect()
        return prometheus_client.generate_latest(_Collected(families))

    def _ended(self, lane: tuple[str, str], tenant: tuple[str, str], job: JobState) -> None:
        counts = self._counts
        counts["fairlane_jobs_ended"][
            *lane, job.status.value, job.error.code if job.error else ""
        ] += 1
        if job.attempt:
            counts["fairlane_tenant_prompt_tokens"][tenant] += job.prompt_tokens
            counts["fairlane_tenant_cached_tokens"][tenant] += job.cached_tokens
        unfinished = "error" if job.status is Status.FAILED else "abort"
        for choice in job.choices:
            counts["vllm:request_success"][*lane, choice.finish_reason or unfinished] += 1
        if job.status is Status.COMPLETED:
            self._measure(lane, "e2e_request_latency", job.eligible_at, job.finished_at)
            self._measure(lane, "request_inference_time", job.started_at, job.finished_at)
            self._measure(lane, "request_decode_time", job.began_at, job.finished_at)
            if (steps := max(job.positions) - 1) > 0 and not job.spec.pool:
                times = (job.began_at, job.finished_at)
                self._measure(lane, "request_time_per_output_token", *times, steps)
            for name, tokens in (
                ("prompt", job.prompt_tokens),
                ("generation", job.output_tokens),
            ):
                self._observe(f"vllm:request_{name}_tokens", lane, tokens)

    def _measure(
        self,
        lane: tuple[str, str],
        name: str,
        since: float | None,
        until: float | None,
        per: int = 1,
    ) -> None:
        if since is not None and until is not None:
            self._observe(f"vllm:{name}_seconds", lane, max(0.0, until - since) / per)

    def _observe(self, histogram: str, lane: tuple[str, str], value: float) -> None:
        counts, (_, bounds) = self._counts[histogram], _HISTOGRAMS[histogram]
        counts[*lane, str(bisect_left(bounds, value))] += 1
        counts[*lane, _SUM] += value

    def _count(self, name: str, *key: str) -> float:
        return self._counts[name].get(key, 0) + self._of_peers[name].get(key, 0)

    def _histograms(self) -> Iterator[Metric]:
        for name, (text, bounds) in _HISTOGRAMS.items():
            family = HistogramMetricFamily(name, text, labels=_LANE)
            ends = [*(str(float(each)) for each in bounds), "+Inf"]
            for lane in ((model, each.value) for model in self._models for each in Lane):
                counts = accumulate(self._count(name, *lane, str(n)) for n in range(len(ends)))
                buckets = list(zip(ends, counts, strict=True))
                family.add_metric(lane, buckets, self._count(name, *lane, _SUM))
            yield family

    def _counters(self, tenant: str | None) -> Iterator[Metric]:
        for name, (text, labels) in _COUNTERS.items():
            family = CounterMetricFamily(name, text, labels=labels)
            for values in self._counts[name] | self._of_peers[name]:
                if labels != _TENANT or tenant in (None, values[1]):
                    family.add_metric(values, self._count(name, *values))
            yield family


class _Collected(NamedTuple):
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


def _gauges(reports: list[ModelReport], replica: ReplicaState) -> Iterator[Metric]:
    lanes = {(r.model, lane.value): each for r in reports for lane, each in r.lanes.items()}
    workers = {(report.model, each.id): each for report in reports for each in report.workers}
    for gauges, labels, sources in (
        (_LANE_GAUGES, _LANE, lanes),
        (_WORKER_GAUGES, _ENGINE, workers),
    ):
        for name, (text, field) in gauges.items():
            values = {key: getattr(source, field) for key, source in sources.items()}
            yield _filled(GaugeMetricFamily(name, text, labels=labels), values)
    preemptions = CounterMetricFamily("vllm:num_preemptions", "Sequences evicted.", labels=_ENGINE)
    yield _filled(preemptions, {key: each.preemptions for key, each in workers.items()})
    for name, text, values in (
        (
            "fairlane_workers",
            "Workers that take jobs.",
            [sum(not w.draining for w in r.workers) for r in reports],
        ),
        (
            "fairlane_workers_needed",
            "To meet the jobs' deadlines.",
            [r.workers_needed for r in reports],
        ),
        (
            "fairlane_scheduled_jobs",
            "Jobs that have a start_at, and have yet to start.",
            [r.scheduled for r in reports],
        ),
        (
            "fairlane_queue_capacity",
            "The most jobs that may wait.",
            [replica.limits.capacity] * len(reports),
        ),
    ):
        by_model = {(r.model,): value for r, value in zip(reports, values, strict=True)}
        yield _filled(GaugeMetricFamily(name, text, labels=["model_name"]), by_model)
    for gauge in (
        ("fairlane_broker_up", "1 while this replica's writes land.", replica.is_connected),
        ("fairlane_log_lag_seconds", "How far this replica is behind the log.", replica.lag_s),
        ("fairlane_file_store_ok", "1 while it has the deployment's files.", replica.has_store),
        ("fairlane_open_requests", "Requests and streams open on it.", replica.open_requests),
    ):
        yield GaugeMetricFamily(*gauge)


def _slack(batches: Mapping[str, Iterable[BatchState]], now: float, caller: Caller) -> Metric:
    """Without a forecast, a batch's slack is the time to its deadline, which it cannot exceed."""
    name, text = "fairlane_batch_slack_seconds", "From a batch's expected end to its deadline."
    slack = {
        (model, spec.tenant, batch.id): spec.finish_by - (batch.expected_end_at(now) or now)
        for model, some in batches.items()
        for batch in some
        if (spec := batch.spec).finish_by and batch.is_open and not spec.part_of
        if caller.settings.admin or spec.namespace == caller.namespace
    }
    return _filled(GaugeMetricFamily(name, text, labels=(*_TENANT, "batch")), slack)


def _filled(
    family: GaugeMetricFamily | CounterMetricFamily, values: Mapping[Any, float | None]
) -> Metric:
    for labels, value in values.items():
        if value is not None:
            family.add_metric(labels, value)
    return family
