"""Fits a conversation's messages to what its chat template has a place for."""

from collections import deque
from itertools import groupby, takewhile

from ...schemas.bodies.replies import Json
from ..replies.families import BARE, HERMES
from ..replies.formats import CallFormat, Tags, json_text
from ..replies.profile import TemplateProfile
from .template_traits import (
    NO_THOUGHT,
    THOUGHT_FIELDS,
    as_parts,
    make_message,
    with_thought_as_part,
)

_TOOL_GUIDE = """You can call these functions:
{functions}

To call one, reply in this form. If none is needed, just answer.
{form}"""


def fit_to_template(
    profile: TemplateProfile, messages: list[Json], tools: list[Json]
) -> list[Json]:
    """Rewrites the messages so that the template neither refuses nor drops any of them.

    Each message's content must be text, and a call's arguments as the caller's JSON gives them.
    """
    traits, history = profile.traits, profile.history
    messages = _with_call_ids(profile.calls, messages)
    if traits.system != "anywhere":
        messages = inline_late_system_messages(messages)
    has_place = history.shows_system_after_results or messages[-1]["role"] != "tool"
    messages = _with_systems_merged(traits.system if has_place else "nowhere", messages)
    if traits.wants_alternation:
        messages = _alternating(messages)
    if history.one_call_each:
        messages = _one_call_each(messages)
    messages = [
        _fit_assistant_message(profile, each) if each["role"] == "assistant" else each
        for each in messages
    ]
    if not history.shows_results:
        messages = _with_results_in_words(messages)
        messages = _alternating(messages) if traits.wants_alternation else messages
    elif not history.takes_user_after_results:
        messages = _with_results_answered(messages)
    if tools and not traits.tools_variable:
        # Not in a system message of its own, which some templates refuse.
        functions = "\n".join(json_text(tool["function"]) for tool in tools)
        format = _format_for_history(profile.calls)
        is_json = format.syntax in ("object", "json")
        arguments = "JSON_OBJECT" if is_json else _arguments_text(format, {"ARGUMENT": "VALUE"})
        form = _calls_text(format, [("FUNCTION_NAME", arguments)])
        guide = _TOOL_GUIDE.format(
            functions=functions, form=form.replace('"FUNCTION_NAME"', "FUNCTION_NAME")
        )
        messages = _prepend_text(messages, guide)
    return list(map(as_parts, messages)) if traits.wants_parts else messages


def _prepend_text(messages: list[Json], text: str) -> list[Json]:
    if not messages or messages[0]["role"] == "assistant":
        return [make_message("user", text), *messages]
    return [messages[0] | {"content": f"{text}\n\n{messages[0]['content']}"}, *messages[1:]]


def inline_late_system_messages(messages: list[Json]) -> list[Json]:
    """Adds each system message after the start to the user's or tool's message beside it.

    In the first message it would change the start of the prompt, and nothing would be found in the
    prefix cache. As a user's own message it would end a tool loop, and templates drop the thoughts
    of a loop that has ended.
    """
    kept = list(takewhile(_is_system, messages))
    waiting: list[Json] = []
    for is_system, group in groupby(messages[len(kept) :], _is_system):
        first, *rest = group
        if is_system and kept[-1]["role"] == "assistant":
            waiting = [first, *rest]
        elif is_system:
            kept[-1] = kept[-1] | {"content": _content_of([kept[-1], first, *rest])}
        else:
            if waiting and first["role"] == "assistant":
                kept.append(make_message("user", _content_of(waiting)))
            elif waiting:
                first = first | {"content": _content_of([*waiting, first])}
            kept += [first, *rest]
            waiting = []
    return [*kept, make_message("user", _content_of(waiting))] if waiting else kept


def _is_system(message: Json) -> bool:
    return message["role"] == "system"


def _content_of(messages: list[Json]) -> str | list[Json]:
    """Joins the contents of several messages, as a list of parts if any of theirs is one."""
    if all(isinstance(each["content"], str) for each in messages):
        return "\n\n".join(filter(None, (each["content"] for each in messages)))
    return [part for each in messages for part in as_parts(each)["content"]]


def _with_systems_merged(place: str, messages: list[Json]) -> list[Json]:
    systems = list(takewhile(_is_system, messages))
    if len(systems) <= {"first": 1, "nowhere": 0}.get(place, len(systems)):
        return messages
    text, others = _content_of(systems), messages[len(systems) :]
    if place == "nowhere":
        return _prepend_text(others, str(text))
    return [systems[0] | {"content": text}, *others]


def _alternating(messages: list[Json]) -> list[Json]:
    """Merges consecutive messages of one role, up to and including one that has calls."""
    runs: list[list[Json]] = []
    for message in messages:
        last = runs[-1][-1] if runs else {}
        is_same = message["role"] == last.get("role") and message["role"] in ("user", "assistant")
        if is_same and "tool_calls" not in last and isinstance(message["content"], str):
            runs[-1].append(message)
        else:
            runs.append([message])
    return [_merge_messages(run) if run[1:] else run[0] for run in runs]


def _merge_messages(run: list[Json]) -> Json:
    fields = {key: value for message in run for key, value in message.items()}
    return fields | {"content": _content_of(run)}


def _with_call_ids(format: CallFormat, messages: list[Json]) -> list[Json]:
    ids: dict[str, str] = {}
    count = 0
    for message in messages:
        for call in message.get("tool_calls", ()):
            given = call["id"]
            call["id"] = ids[given] = format.call_id(given, call["function"]["name"], count)
            count += 1
        if given := message.get("tool_call_id"):
            message["tool_call_id"] = ids.get(given) or format.call_id(given, "", count)
    return messages


def _one_call_each(messages: list[Json]) -> list[Json]:
    """Gives each of a message's calls a message of its own, followed by its result.

    The results must be in the order of the calls.
    """
    split: list[Json] = []
    waiting: deque[Json] = deque()
    for message in messages:
        if message["role"] == "tool":
            split += [waiting.popleft(), message] if waiting else [message]
            continue
        split += waiting
        waiting.clear()
        if len(calls := message.get("tool_calls", ())) > 1:
            waiting += (make_message("assistant", "") | {"tool_calls": [each]} for each in calls)
            waiting[0] = message | {"tool_calls": calls[:1]}
        else:
            split.append(message)
    return [*split, *waiting]


def _fit_assistant_message(profile: TemplateProfile, message: Json) -> Json:
    history, calls = profile.history, message.get("tool_calls")
    thoughts = (message.get(name) for name in THOUGHT_FIELDS)
    thought = next((each for each in thoughts if each and isinstance(each, str)), None)
    if calls and not history.writes_calls:
        format = _format_for_history(profile.calls)
        listed = [(each["function"]["name"], each["function"]["arguments"]) for each in calls]
        text = _calls_text(
            format, [(name, _arguments_text(format, given)) for name, given in listed]
        )
        message = {key: value for key, value in message.items() if key != "tool_calls"}
        message["content"] = "\n".join(filter(None, [message["content"], text]))
    elif calls:
        for function in (each["function"] for each in calls if history.arguments_as_text):
            if not isinstance(function["arguments"], str):
                function["arguments"] = json_text(function["arguments"])
        if thought and message["content"] and not history.takes_thought_beside_text:
            thought, message["content"] = f"{thought}\n\n{message['content']}", ""
        if not (message["content"] and history.takes_text_beside_calls):
            message["content"] = history.empty_content
    if thought and profile.traits.wants_thought_as_part:
        return with_thought_as_part(message | {"content": message["content"] or ""}, thought)
    if thought:
        return message | dict.fromkeys(THOUGHT_FIELDS, thought)
    return message | NO_THOUGHT if profile.traits.wants_thought_always else message


def _format_for_history(format: CallFormat) -> CallFormat:
    return HERMES if format is BARE or format.syntax in ("gemma", "elements") else format


def _arguments_text(format: CallFormat, arguments: object) -> str:
    if isinstance(arguments, dict) and format.syntax == "python":
        return ", ".join(f"{key}={json_text(value)}" for key, value in arguments.items())
    if isinstance(arguments, dict) and isinstance(tags := format.syntax, Tags):
        return "".join(_tagged(tags, key, value) for key, value in arguments.items())
    return json_text(arguments)


def _tagged(tags: Tags, key: str, value: object) -> str:
    is_string = isinstance(value, str)
    opening = tags.key.replace("{is_string}", json_text(is_string)).replace("{key}", key)
    text = value if is_string else json_text(value)
    return f"{tags.gap}{opening}{tags.pad}{text}{tags.pad}{tags.end}"


def _calls_text(format: CallFormat, calls: list[tuple[str, str]]) -> str:
    each = (
        format.head(name, number) + arguments + format.tail
        for number, (name, arguments) in enumerate(calls)
    )
    start = format.start.replace("{space}", "")
    return format.opener + start + format.between.join(each) + format.closer


def _with_results_answered(messages: list[Json]) -> list[Json]:
    answered: list[Json] = []
    for message in messages:
        if message["role"] == "user" and answered and answered[-1]["role"] == "tool":
            # Some refuse an empty one too.
            answered.append(make_message("assistant", " "))
        answered.append(message)
    return answered


def _with_results_in_words(messages: list[Json]) -> list[Json]:
    plain: list[Json] = []
    results: list[str] = []
    for message, following in zip(messages, [*messages[1:], {}], strict=True):
        if message["role"] != "tool":
            plain.append(message)
            continue
        results.append(f"<tool_response>\n{message['content']}\n</tool_response>")
        if following.get("role") != "tool":
            plain.append(make_message("user", "\n".join(results)))
            results = []
    return plain
