"""The manual's examples work, and its links lead somewhere."""

import os
import re
import shlex
import subprocess
from pathlib import Path

import click

from devkit.local import require
from devkit.processes import FAIRLANE
from fairlane.cli.main import fairlane
from fairlane.schemas.policy import Override, Queue, Tenant, Webhook

from ..deployment import eventually
from ..policies import from_toml

ROOT = Path(__file__).parents[2]
PATHS = (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))
PAGES = {path: path.read_text() for path in PATHS}
MANUAL = "".join(PAGES.values())
LOOKING = r"curl |fairlane (status|jobs|lanes|workers|policy|usage|audit) "


def commands():
    for block in re.findall(r"```sh\n(.*?)```", MANUAL, re.S):
        # A line that begins with a space goes on from the one before.
        yield from (each.removeprefix(".venv/bin/") for each in re.split(r"\n(?! )", block.strip()))


def test_every_flag_and_policy_setting_is_named():
    flags = [
        param.opts[0] for role in ("serve", "worker") for param in fairlane.commands[role].params
    ]
    settings = [name for each in (Queue, Override, Tenant, Webhook) for name in each.model_fields]
    assert [name for name in flags + settings if f"`{name}" not in MANUAL] == []
    for example in re.findall(r"```toml\n(.*?)```", MANUAL, re.S):
        from_toml(example)


def test_every_link_has_its_file_and_heading():
    for page, text in PAGES.items():
        for name, anchor in re.findall(r"\]\(([^:)#]*)#?([\w-]*)\)", text):
            target = (page.parent / name).resolve() if name else page
            assert target.exists(), (page.name, name)
            headings = re.findall(r"^#+ (.*)", PAGES.get(target, ""), re.M)
            anchors = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
            assert not anchor or anchor in anchors, (page.name, name, anchor)


def test_every_command_has_only_flags_that_exist():
    for line in (each for each in commands() if each.startswith("fairlane ")):
        command, words = fairlane, shlex.split(line, comments=True)[1:]
        while isinstance(command, click.Group):
            command = command.commands[words.pop(0)]
        known = {name for param in command.params for name in param.opts}
        assert {word for word in words if word.startswith("--")} <= known, line


def test_the_examples_that_talk_to_a_service_succeed(on_kafka):
    require("curl", "curl")
    api = on_kafka.api("--max-model-len", 100, role="serve")
    table = ROOT / "docs" / "examples" / "tickets.csv"
    form = {"data": {"purpose": "table"}, "files": {"file": (table.name, table.read_bytes())}}
    report = {"file_id": api.post("/v1/files", **form).json()["id"], "prompt": "{text}"}
    values = {
        "docs/examples/tickets.csv": str(table),
        "FILE_ID": report["file_id"],
        "REPORT_ID": api.post("/v1/reports", json=report).json()["id"],
        "JOB_ID": api.outcome(api.submit())["id"],
        "WORKER_ID": eventually(lambda: api.queue()["workers"])[0]["id"],
        "http://127.0.0.1:8000": api.server.url,
        "curl ": "curl --fail-with-body --silent ",
    }
    env = os.environ | {
        "FAIRLANE_URL": api.server.url,
        "PATH": f"{FAIRLANE.parent}:{os.environ['PATH']}",
    }
    lines = [each for each in commands() if re.match(LOOKING, each + " ")]
    assert len(lines) > 10
    for line in lines:
        for name, value in values.items():
            line = line.replace(name, value)
        done = subprocess.run(line, shell=True, env=env, cwd=on_kafka.folder, capture_output=True)
        assert done.returncode == 0, (line, done.stdout, done.stderr)
