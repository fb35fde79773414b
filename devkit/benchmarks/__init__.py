"""`make bench`: every benchmark beside its peer, on real Kafka.

Arguments name the parts to run; by default, all of them. Those named `baseline` need `BASELINE`.
`KAFKA=HOST:PORT` uses a broker that is already running, whose JVM is warm, in place of a new one.
`CASES` names some of the cases of `queue_cost`, `following` or `one_gpu`.
"""

import asyncio
import json
import os
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from ...text.checkpoints.hub import locate
from ..calls import retried
from ..kafka_broker import KafkaBroker
from .engine.adapters import adapters
from .engine.baseline import BASELINE, baseline, baseline_mixed
from .engine.drafting import sampling, speculation
from .engine.embedding import embed, embed_memory
from .engine.four_bits import int4_dense, int4_experts, int4_large
from .engine.host_time import host_time
from .engine.hybrid import hybrid
from .engine.quality import quality
from .engine.speed import lengths, prefix, throughput
from .queue.batches import batch_rate, batch_size
from .queue.crowds import poll_cost, stalled_bodies, stalls
from .queue.following import fold_rate, following
from .queue.history import history
from .queue.partitions import conversations, one_gpu, simulated_fleet, token_bytes
from .queue.queue_cost import queue_cost
from .queue.queueing import first_token, job_rate, races, streams, takeover
from .queue.usage import usage_query
from .reruns import rerun
from .rig import MODEL, RESULTS, Rig, console
from .scheduling.deadlines import deadlines
from .scheduling.deadlines_live import deadlines_live
from .scheduling.neighbours import neighbours, neighbours_quick
from .scheduling.scheduled import start_at
from .scheduling.sharing import mixed, mixed_variants, policy_cost, shares
from .scheduling.upstream import upstream, upstream_mixed

_OF_THE_MODEL = (throughput, lengths, prefix, quality, mixed, policy_cost, shares, batch_rate)
_OF_THE_ENGINE = (host_time, speculation, sampling, mixed_variants, adapters, hybrid)
_OF_FOUR_BITS = (int4_experts, int4_dense, int4_large)
_OF_A_CHANGE = (baseline, baseline_mixed) if BASELINE else ()
_OF_AN_EMBEDDER = (embed, embed_memory)
_OF_AN_UPSTREAM = (upstream, upstream_mixed)
_OF_THE_QUEUE = (queue_cost, first_token, job_rate, streams, races, takeover, history, batch_size)
_OF_REPORTS = (rerun,)
_OF_TIME = (start_at, deadlines, deadlines_live)
_OF_PARTITIONS = (token_bytes, fold_rate, following, one_gpu, conversations, simulated_fleet)
_OF_A_CROWD = (neighbours, neighbours_quick, poll_cost, stalls, stalled_bodies, usage_query)


def main() -> None:
    groups = (
        _OF_THE_MODEL,
        _OF_THE_ENGINE,
        _OF_FOUR_BITS,
        _OF_A_CHANGE,
        _OF_AN_EMBEDDER,
        _OF_AN_UPSTREAM,
        _OF_THE_QUEUE,
        _OF_TIME,
        _OF_REPORTS,
        _OF_PARTITIONS,
        _OF_A_CROWD,
    )
    parts = {part.__name__: part for group in groups for part in group}
    if unknown := set(sys.argv[1:]) - set(parts):
        sys.exit(f"error: no part named {min(unknown)}; there are {', '.join(parts)}")
    RESULTS.mkdir(exist_ok=True)
    with ExitStack() as stack:
        kafka = os.environ.get("KAFKA") or stack.enter_context(KafkaBroker()).address
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        rig = Rig(kafka, Path(folder), locate(MODEL, weights=True))
        for name in sys.argv[1:] or parts:
            console.print(f"Running {name}")
            result = asyncio.run(parts[name](rig))
            while retried:
                message, count = retried.popitem()
                console.print(f"{count} requests were sent again after: {message}", markup=False)
            (RESULTS / f"{name}.json").write_text(json.dumps(result, indent=1))
