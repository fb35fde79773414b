"""The example bodies on /docs, by route.

People try them on real services. So each is small, names no model, and harms nothing. One that
the default service cannot answer says what it needs, and a word in capitals is for its reader to
replace.
"""

from typing import Any, NamedTuple

from ..schemas.policy import Policy, etag_of


class Example(NamedTuple):
    body: dict[str, Any]
    needs: str = ""
    note: str = ""


_ANY_MODEL = "If several models are served, add `model`. `GET /v1/models` lists them."
_GENERATES = f"The model must generate text. {_ANY_MODEL}"
_WITH_TEMPLATE = f"The model must have a chat template. {_ANY_MODEL}"
_RANKER = "a reranker or an embedding model"

_QUESTION = "What is the capital of France?"
_MESSAGES = [{"role": "user", "content": _QUESTION}]
_PROMPT = {"prompt": "The capital of France is", "max_tokens": 16}
_DOCUMENTS = ["Paris is the capital of France.", "Mulhouse has a railway museum."]

_CHAT = Example({"messages": _MESSAGES, "max_tokens": 16}, note=_WITH_TEMPLATE)
_COMPLETION = Example(_PROMPT, note=_GENERATES)
_RESPONSE = Example({"input": _QUESTION, "max_output_tokens": 16}, note=_WITH_TEMPLATE)
_JOB = Example({"url": "/v1/completions", "body": _PROMPT}, note=_GENERATES)
_RERANK = Example({"query": _QUESTION, "documents": _DOCUMENTS}, _RANKER)
_REPORT = Example(
    {"file_id": "TABLE_ID", "prompt": "Summarise: {text}", "max_tokens": 16},
    "the id of a table with a column `text`, from `POST /v1/files` with the purpose `table`",
    _ANY_MODEL,
)

EXAMPLES = {
    "POST /v1/chat/completions": _CHAT,
    "POST /v1/chat/completions/render": _CHAT,
    "POST /v1/completions": _COMPLETION,
    "POST /v1/completions/render": _COMPLETION,
    "POST /v1/responses": _RESPONSE,
    "POST /v1/responses/render": _RESPONSE,
    "POST /v1/messages": _CHAT,
    "POST /v1/messages/render": _CHAT,
    "POST /v1/messages/count_tokens": Example({"messages": _MESSAGES}, note=_WITH_TEMPLATE),
    "POST /inference/v1/generate": Example(
        {"token_ids": [100, 101, 102], "sampling_params": {"max_tokens": 16}},
        note=f"The render routes make such a body from a real prompt. {_GENERATES}",
    ),
    "POST /tokenize": Example({"prompt": _QUESTION}, note=_ANY_MODEL),
    "POST /detokenize": Example({"tokens": [100, 101, 102]}, note=_ANY_MODEL),
    "POST /v1/embeddings": Example({"input": _DOCUMENTS}, "an embedding model"),
    "POST /v1/rerank": _RERANK,
    "POST /v2/rerank": _RERANK,
    "POST /v1/score": Example({"queries": _QUESTION, "documents": _DOCUMENTS}, _RANKER),
    "POST /v1/jobs": _JOB,
    "POST /v1/jobs/estimate": _JOB,
    "PATCH /v1/jobs/{job_id}": Example({"lane": "batch"}, "the id of a job that has not ended"),
    "POST /v1/batches": Example(
        {"input_file_id": "FILE_ID", "endpoint": "/v1/completions"},
        "the id of a file of completion requests, from `POST /v1/files`",
    ),
    "PATCH /v1/batches/{batch_id}": Example(
        {"finish_by": None}, "the id of a batch that has not ended"
    ),
    "POST /v1/reports": _REPORT,
    "POST /v1/reports/estimate": _REPORT,
    "POST /v1/reports/trial": _REPORT,
    "PUT /admin/policy": Example(
        {"etag": etag_of(Policy().shown()), "queue": {"capacity": Policy().queue.capacity}},
        note="This `etag` is the default policy's, so a service with any other answers 412 and "
        "keeps it. To change a policy, edit what `GET /admin/policy` gives, and send it whole.",
    ),
    "PUT /admin/partitions": Example(
        {"count": 1},
        note="A count can never be lowered. So this one changes nothing, and a service with more "
        "partitions refuses it.",
    ),
    "POST /admin/cancel": Example(
        {"tenant": "TENANT", "lane": "batch"}, note="It cancels nothing until you name a tenant."
    ),
    "POST /admin/tenants": Example(
        {"name": "example", "settings": {"weight": 2, "tokens_per_month": 1_000_000}},
        "a service that has keys. The dashboard's Teams view makes the first tenant and its key",
        "Nobody can use the new tenant until you make a key for it.",
    ),
    "PATCH /admin/tenants/{tenant_id}": Example(
        {"settings": {"weight": 1}, "expected": {"weight": 2}},
        "the id of a tenant whose weight is 2, such as the one that `POST /admin/tenants` makes",
    ),
    "POST /admin/keys": Example({"tenant": "TENANT", "name": "example"}, "the name of a tenant"),
}

# The page would otherwise offer a path's first choice, which is to pause or drain.
PATH_EXAMPLES = {"action": "resume"}
