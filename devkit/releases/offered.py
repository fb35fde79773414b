"""Names all that users can depend on, one line for each.

`python -P offered.py URL KEY` prints them. The Python of the release in question runs it, so it
imports nothing from devkit.
"""

import json
import re
import sys
import urllib.request
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import click
from prometheus_client.parser import text_string_to_metric_families

# These are not in the OpenAPI document.
_PAGES = ("/", "/docs", "/openapi.json")


def offered(url: str, key: str) -> dict[str, list[str]]:
    """The service must have a worker and have run a job, or some metrics are missing."""
    # By name, since this file also runs in an earlier release's environment.
    fairlane = import_module("fairlane.cli.main").fairlane
    policy = import_module("fairlane.schemas.policy").Policy.model_json_schema()

    def get(path: str) -> str:
        request = urllib.request.Request(url + path, headers={"Authorization": f"Bearer {key}"})
        with urllib.request.urlopen(request, timeout=60) as reply:
            return reply.read().decode()

    commands = dict(_commands("fairlane", fairlane))
    params = [(name, each) for name, command in commands.items() for each in command.params]
    pages = [f"GET {path}" for path in _PAGES if get(path)]
    found = {
        "routes": [*_routes(json.loads(get("/openapi.json"))), *pages],
        "commands": commands,
        "flags": [f"{name} {flag}" for name, each in params for flag in _flags(each)],
        "variables": [f"{each.envvar} {name}" for name, each in params if each.envvar],
        "policy keys": _keys(policy, policy["$defs"], ""),
        "metrics": _metrics(get("/metrics")),
    }
    return {kind: sorted(set(names)) for kind, names in found.items()}


def _routes(document: dict[str, Any]) -> Iterator[str]:
    for path, methods in document["paths"].items():
        for method, route in methods.items():
            # No client sees what a part of the path is called.
            yield (name := f"{method.upper()} {re.sub(r'{.*?}', '{}', path)}")
            for each in route.get("parameters", ()):
                if each["in"] != "path":
                    yield f"{name} {each['in']} {each['name']}"


def _commands(name: str, command: click.Command) -> Iterator[tuple[str, click.Command]]:
    yield name, command
    if isinstance(command, click.Group):
        for word, each in command.commands.items():
            yield from _commands(f"{name} {word}", each)


def _flags(param: click.Parameter) -> Iterator[str]:
    if isinstance(param, click.Option):
        for flag in (*param.opts, *param.secondary_opts):
            yield flag
            if isinstance(param.type, click.Choice):
                yield from (f"{flag} {choice}" for choice in param.type.choices)


def _keys(schema: Any, definitions: dict[str, Any], path: str) -> Iterator[str]:
    if not isinstance(schema, dict):
        return
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    yield from (f"{path} = {value}" for value in schema.get("enum", ()))
    for name, each in schema.get("properties", {}).items():
        yield (key := f"{path}.{name}".lstrip("."))
        yield from _keys(each, definitions, key)
    for each in schema.get("anyOf", ()):
        yield from _keys(each, definitions, path)
    for part in ("items", "additionalProperties"):
        yield from _keys(schema.get(part), definitions, f"{path}.*")


def _metrics(text: str) -> Iterator[str]:
    for family in text_string_to_metric_families(text):
        # These are the library's own, and depend on the operating system.
        if not family.name.startswith("process_"):
            yield f"{family.name} is a {family.type}"
            yield from (f"{family.name} by {name}" for s in family.samples for name in s.labels)


if __name__ == "__main__":
    print(json.dumps(offered(*sys.argv[1:]), indent=1))
