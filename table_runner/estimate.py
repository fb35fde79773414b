"""What a run would cost, from a sample of its requests. Nothing is queued."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from statistics import fmean

import msgspec

from ..schemas.errors import ServiceError
from ..tables.results import Json, Summary, reply_of
from .rounds import Round
from .service import Service

SAMPLE_ROWS = 1000
_NOT_ABOUT_THE_ROW = ("invalid_api_key", "method_not_allowed", "bad_reply", "unreachable")


@dataclass(slots=True)
class Estimate:
    """The tokens and time that the rows without an answer would take."""

    sampled: int
    # The rows of the sample that the service would refuse.
    refused: Summary = field(default_factory=Summary)
    # Those that leave less room for an answer than they should.
    cramped: int = 0
    prompt_tokens: float = 0
    max_output_tokens: float = 0
    # Known if some rows already have answers.
    likely_output_tokens: float | None = None
    # The seconds that the service takes for a token of a prompt and of an answer, if it can say.
    token_s: tuple[float, float] | None = None

    def seconds(self, output_tokens: float) -> float:
        assert self.token_s is not None
        return self.prompt_tokens * self.token_s[0] + output_tokens * self.token_s[1]


def ask_estimate(service: Service, url: str, body: bytes) -> Json:
    job = {"url": url, "lane": "batch", "body": msgspec.Raw(body)}
    return service.request("POST", "/v1/jobs/estimate", content=msgspec.json.encode(job))


def estimate(service: Service, rows: Round, answer_room: Callable[[int], int]) -> Estimate:
    """`answer_room` gives the tokens that an answer should have in a context of some size."""
    sample, left = rows.sample(SAMPLE_ROWS), rows.left()[0]
    found = Estimate(len(sample))
    for url, body, line in sample:
        try:
            each = ask_estimate(service, url, body)
        except ServiceError as error:
            if error.code in _NOT_ABOUT_THE_ROW or (error.status or 0) >= 500:
                raise
            found.refused.fail(line, {"code": error.code, "message": error.message})
            continue
        room = each["max_output_tokens"]
        found.cramped += room < answer_room(each["prompt_tokens"] + room)
        found.prompt_tokens += each["prompt_tokens"] * left / len(sample)
        found.max_output_tokens += each["max_output_tokens"] * left / len(sample)
        if each["prompt_token_s"] is not None:
            found.token_s = (each["prompt_token_s"], each["output_token_s"])
    results = (result for _, result in rows.outcomes() if result and result["response"])
    usages = [reply_of(each).get("usage") or {} for each in islice(results, SAMPLE_ROWS)]
    if outputs := [each.get("completion_tokens", each.get("output_tokens", 0)) for each in usages]:
        found.likely_output_tokens = min(fmean(outputs) * left, found.max_output_tokens)
    return found
