"""A request's sampling fields become the settings that an engine runs."""

import secrets
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..schemas.bodies.requests import SamplingParams
from ..schemas.errors import Refusal, invalid
from ..schemas.inference.sampling import Sampling
from ..schemas.inference.scores import MAX_LOGPROB_VALUES
from ..schemas.reply_options import Reading
from ..text.constraints.grammars import Constraint, grammar_of
from ..text.model import Model
from ..text.tokens import check_ids, encode


@dataclass(frozen=True, slots=True)
class RenderFlags:
    """The operator's flags that decide how requests are rendered."""

    max_logprobs: int = -1
    max_logprob_values: int = MAX_LOGPROB_VALUES
    # Images are taken even while no worker for them is up.
    upstream: bool = False
    # With --upstream-mode chat: every conversation goes to the upstream as messages.
    relays_chat: bool = False
    # As the flags of these names.
    reasoning_parser: str = "auto"
    tool_call_parser: str = "auto"
    allowed_media_domains: tuple[str, ...] = ()


class Setting(NamedTuple):
    """A number that a request gave, and the name that it has on its route."""

    field: str
    value: int | None


@dataclass(frozen=True, slots=True)
class RouteSettings:
    """The settings that routes name or default in ways of their own."""

    max_tokens: Setting
    default_max_tokens: int | None
    logprobs: Setting
    prompt_logprobs: Setting
    # Such as the model's generation_config.json.
    defaults: dict[str, Any]
    constraint: Constraint | None = None
    keeps_special_tokens: bool = False
    # How thoughts are set apart, if they are.
    reading: Reading | None = None


def resolve(
    model: Model,
    params: SamplingParams,
    settings: RouteSettings,
    lengths: list[int],
    context: int,
    flags: RenderFlags,
) -> Sampling:
    """A request's sampling settings, with defaults and limits, for prompts of these `lengths`."""

    def setting(name: str, default: float) -> float:
        candidates = (getattr(params, name), settings.defaults.get(name), default)
        return next(value for value in candidates if value is not None)

    logprobs = _width(model, settings.logprobs, "sample", flags)
    prompt_logprobs = _width(model, settings.prompt_logprobs, "prompt", flags)
    max_tokens = _max_tokens(settings, context - min(lengths))
    choices = lengths * (params.n or 1)
    max_tokens = _within_reply_size(settings, choices, max_tokens, logprobs, prompt_logprobs, flags)
    if (min_tokens := params.min_tokens) is None:
        # The model's own minimum gives way to what the request asks for.
        is_bound = settings.constraint or params.allowed_token_ids
        min_tokens = 0 if is_bound else min(settings.defaults.get("min_new_tokens", 0), max_tokens)
    if min_tokens > max_tokens:
        raise invalid("min_tokens", f"`min_tokens` is above the output limit of {max_tokens}.")
    stop = settings.defaults.get("stop", []) if params.stop is None else params.stop
    stop = [stop] if isinstance(stop, str) else stop
    if "" in stop:
        raise invalid("stop", "`stop` must not hold an empty string.")
    reading = settings.reading if stop else None
    check_ids(model, "stop_token_ids", params.stop_token_ids or [])
    check_ids(model, "allowed_token_ids", params.allowed_token_ids or [])
    sampling = Sampling(
        max_tokens=max_tokens,
        temperature=setting("temperature", 1.0),
        top_p=setting("top_p", 1.0),
        top_k=max(0, int(setting("top_k", 0))),
        min_p=setting("min_p", 0.0),
        seed=secrets.randbits(63) if params.seed is None else params.seed,
        seed_is_given=params.seed is not None,
        repetition_penalty=setting("repetition_penalty", 1.0),
        presence_penalty=setting("presence_penalty", 0.0),
        frequency_penalty=setting("frequency_penalty", 0.0),
        logit_bias=settings.defaults.get("logit_bias", {})
        | _logit_bias(model, params.logit_bias or {}),
        allowed_token_ids=tuple(params.allowed_token_ids or ()),
        bad_token_runs=_bad_runs(model, params.bad_words or []),
        bad_words=tuple(params.bad_words or ()),
        grammar=_grammar(model, params, settings.constraint),
        logprobs=logprobs,
        prompt_logprobs=prompt_logprobs,
        min_tokens=min_tokens,
        eos_token_ids=() if params.ignore_eos else model.eos_token_ids,
        stop_token_ids=tuple(params.stop_token_ids or ()),
        stop=tuple(stop),
        thought_format=reading.format if reading else None,
        in_thought=bool(reading and reading.in_thought),
        include_stop_str_in_output=bool(params.include_stop_str_in_output),
        skip_special_tokens=params.skip_special_tokens is not False
        and not settings.keeps_special_tokens,
    )
    _require_a_free_token(sampling)
    return sampling


def _max_tokens(settings: RouteSettings, room: int) -> int:
    field, asked = settings.max_tokens
    if asked == 0:
        raise invalid(field, f"`{field}` must be at least 1, except on completions with `echo`.")
    return min(asked or settings.default_max_tokens or room, room)


def _width(model: Model, setting: Setting, kind: str, flags: RenderFlags) -> int | None:
    field, asked = setting
    width = model.vocab_size if asked == -1 else asked
    most = (
        model.vocab_size if flags.max_logprobs == -1 else min(flags.max_logprobs, model.vocab_size)
    )
    if width and width > most:
        message = f"Requested {kind} logprobs of {width}, which is greater than max allowed: {most}"
        raise invalid(field, f"{message} (parameter={field}, value={width})")
    return width


def _within_reply_size(
    settings: RouteSettings,
    choices: list[int],
    max_tokens: int,
    logprobs: int | None,
    prompt_logprobs: int | None,
    flags: RenderFlags,
) -> int:
    """The output limit, reduced to fit the limit on log probabilities unless the caller set it."""
    limit = flags.max_logprob_values
    of_prompts = 0 if prompt_logprobs is None else sum(choices) * (prompt_logprobs + 1)
    per_position = 0 if logprobs is None else len(choices) * (logprobs + 1)
    if per_position and settings.max_tokens.value is None:
        max_tokens = max(1, min(max_tokens, (limit - of_prompts) // per_position))
    if (values := of_prompts + per_position * max_tokens) > limit:
        field = (settings.prompt_logprobs if 2 * of_prompts > values else settings.logprobs).field
        message = (
            f"With this `{field}` the reply could hold {values} log probabilities, and the limit "
            f"is {limit}. Ask for fewer, or for fewer tokens."
        )
        raise Refusal(400, "reply_too_large", message, param=field)
    return max_tokens


def _logit_bias(model: Model, given: dict[str, float]) -> dict[int, float]:
    if not all(key.isascii() and key.isdigit() and len(key) < 12 for key in given):
        raise invalid("logit_bias", "The keys of `logit_bias` must be token ids.")
    logit_bias = {int(key): bias for key, bias in given.items()}
    check_ids(model, "logit_bias", list(logit_bias))
    return logit_bias


def _bad_runs(model: Model, words: list[str]) -> tuple[tuple[int, ...], ...]:
    """The token sequences that spell the words, with and without a leading space."""
    if not all(map(str.strip, words)):
        raise invalid("bad_words", "`bad_words` must not hold a blank string.")
    if not model.has_tokenizer:
        return ()
    forms = (lead + word.lstrip() for word in words for lead in ("", " "))
    runs = {tuple(encode(model, form, False, 0)) for form in forms} - {()}
    check_ids(model, "bad_words", [token_id for run in runs for token_id in run])
    return tuple(sorted(runs))


def _grammar(model: Model, params: SamplingParams, constraint: Constraint | None) -> str | None:
    if constraint is None:
        return None
    # Each could rule out the only token that the grammar allows.
    for field in ("ignore_eos", "min_tokens", "allowed_token_ids", "bad_words"):
        if getattr(params, field):
            raise invalid(field, f"`{field}` cannot be combined with `{constraint.field}`.")
    return grammar_of(model, constraint)


def _require_a_free_token(sampling: Sampling) -> None:
    barred = {run[-1] for run in sampling.bad_token_runs}
    barred.update(sampling.ending_token_ids if sampling.min_tokens else ())
    if sampling.allowed_token_ids and barred.issuperset(sampling.allowed_token_ids):
        message = "`bad_words` or `min_tokens` could rule out all of `allowed_token_ids`."
        raise invalid("allowed_token_ids", message)
