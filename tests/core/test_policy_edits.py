"""Edits of the policy file, and secrets that come from the environment."""

from pathlib import Path

import pytest

from fairlane.api.http.auth import identify
from fairlane.core.control.keys import KeyRing
from fairlane.core.control.policy_edits import Conflict, apply_edit, apply_removals, next_revision
from fairlane.core.control.policy_secrets import expand_secrets
from fairlane.schemas.errors import Refusal
from fairlane.schemas.policy import InvalidPolicy, hash_key, parse_policy

from ..commands import fairlane
from ..deployment import eventually
from ..policies import POLICY, accepts, configured, from_toml

FILE = '[tenants.a]\nkeys = ["old", "kept"]\n[tenants.b]\nkeys = ["b"]\n'
ROTATED = FILE.replace('"old"', '"new"')


def applied(before, after, in_force, revoked=()):
    texts = [text and from_toml(text) for text in (before, after, in_force)]
    ring = KeyRing()
    ring.revocations = dict.fromkeys(map(hash_key, revoked), 0.0)
    return parse_policy(next_revision(None, texts[2], apply_edit(*texts), ring, 0).policy)


@pytest.mark.parametrize(
    ("after", "in_force", "expected"),
    [
        (FILE + "[lanes.batch]\nweight = 2", ROTATED, ROTATED + "[lanes.batch]\nweight = 2"),
        (FILE.replace("kept", "x"), ROTATED, ROTATED.replace('"new", "kept"', '"x", "new"')),
        (FILE + "weight = 2", FILE + "max_queued = 5", FILE + "max_queued = 5\nweight = 2"),
        (FILE + "weight = 2", FILE + "weight = 3", FILE + "weight = 2"),
        (FILE.partition("[tenants.b]")[0], FILE + "weight = 3", FILE.partition("[tenants.b]")[0]),
        (ROTATED, FILE + "[tenants.c]", ROTATED + "[tenants.c]"),
        (ROTATED, FILE.partition("[tenants.b]")[0], ROTATED.partition("[tenants.b]")[0]),
    ],
)
def test_an_edit_applies_only_what_it_changed(after, in_force, expected):
    assert applied(FILE, after, in_force) == from_toml(expected)


@pytest.mark.parametrize(
    ("before", "after", "in_force", "key"),
    [
        (ROTATED, FILE, ROTATED, "tenants.a.keys"),
        (None, FILE + "weight = 2", ROTATED, "tenants.a.keys"),
        (None, FILE + "weight = 2", FILE + "[tenants.added]", "tenants.added"),
        (FILE, FILE + "weight = 2", FILE.partition("[tenants.b]")[0], "tenants.b"),
        (FILE, FILE.replace('["b"]', '["new"]'), ROTATED, "tenants"),
    ],
)
def test_an_edit_that_would_undo_an_admin_s_change_is_refused_by_name(before, after, in_force, key):
    with pytest.raises(Conflict) as conflict:
        applied(before, after, in_force, revoked=["old"])
    assert conflict.value.key == key and key in str(conflict.value)


RIGHTS = """admin = true
models = ["x", "y"]
webhook = { url = "http://127.0.0.1/hook", secret = "a-secret" }
topics = { requests = "in", results = "out" }
"""


@pytest.mark.parametrize(
    ("before", "after", "in_force", "expected"),
    [
        (FILE + "[tenants.c]", FILE, FILE + "[tenants.c]\n[tenants.d]", FILE + "[tenants.d]"),
        (ROTATED, FILE, ROTATED, FILE.replace('"old", ', "")),
        (FILE + RIGHTS, FILE + 'models = ["y", "z"]', FILE + RIGHTS, FILE + 'models = ["y"]'),
        (FILE, FILE + 'models = ["x"]', FILE, FILE + 'models = ["x"]'),
        (FILE + 'models = ["x"]', FILE, FILE + 'models = ["x"]', FILE + 'models = ["x"]'),
        (FILE, FILE + "admin = true\nweight = 2\n[tenants.c]", FILE, FILE),
    ],
)
def test_a_file_that_may_be_stale_only_takes_access_away(before, after, in_force, expected):
    assert apply_removals(*map(from_toml, (before, after, in_force))) == from_toml(expected)


def test_keys_and_webhook_secrets_are_expanded():
    settings = {"tenants": {"a": {"keys": ["sk-${A}", "a$b"], "webhook": {"secret": "${B}"}}}}
    assert expand_secrets(settings, {"A": "one\n", "B": "two"})
    assert settings["tenants"]["a"] == {"keys": ["sk-one", "a$b"], "webhook": {"secret": "two"}}


@pytest.mark.parametrize("key", ["${UNSET}", "${EMPTY}", "${A:-SECRET}", "${A", "${NESTED}"])
def test_a_variable_that_gives_no_secret_is_refused(key):
    with pytest.raises(InvalidPolicy) as error:
        environ = {"A": "SECRET", "EMPTY": " ", "NESTED": "${A}"}
        expand_secrets({"tenants": {"a": {"keys": ["k", key]}}}, environ)
    assert error.value.key == "tenants.a.keys[1]" and "SECRET" not in str(error.value)


def test_a_variable_s_name_that_was_stored_as_a_key_lets_nobody_in():
    stored = parse_policy({"tenants": {"a": {"keys": [hash_key("${ACME_KEY}")]}}})
    with pytest.raises(Refusal):
        identify(stored, "Bearer ${ACME_KEY}", False)


def set_policy(api, text, **variables):
    flags = ["--url", api.server.url, "--api-key", "sk-ops"]
    return fairlane(Path.cwd(), "policy", "set", "-", *flags, input=text, **variables)


def test_a_revoked_key_stays_revoked_through_edits_and_restarts(on_kafka):
    path = configured(on_kafka)
    api = on_kafka.api("--config", path)
    assert set_policy(api, POLICY.replace('"sk-acme"', '"sk-new"')).returncode == 0

    def holds(api, weight):
        ops = api.with_key("sk-ops")
        eventually(
            lambda: ops.get("/admin/policy").json()["lanes"] == {"batch": {"weight": weight}}
        )
        return accepts(api, "sk-new") and not accepts(api, "sk-acme")

    path.write_text(POLICY + "[lanes.batch]\nweight = 2")
    assert holds(api, 2)
    for weight, data_dir in ((3, ".fairlane"), (4, "a-new-container")):
        api.server.stop()
        path.write_text(POLICY + f"[lanes.batch]\nweight = {weight}")
        api = on_kafka.api("--config", path, "--data-dir", data_dir)
        assert holds(api, weight)


def test_variables_are_expanded_by_the_file_s_process_and_the_command_alone(on_kafka, monkeypatch):
    text = POLICY.replace('"sk-acme"', '"${ACME_KEY}"')
    unset = on_kafka.start("api", "--config", configured(on_kafka, text))
    assert unset.process.wait() == 1 and "ACME_KEY, which is not set" in unset.output

    monkeypatch.setenv("ACME_KEY", "sk-of-the-server")
    api = on_kafka.api("--config", configured(on_kafka, text))
    monkeypatch.delenv("ACME_KEY")
    assert accepts(api, "sk-of-the-server") and not accepts(api, "${ACME_KEY}")
    refused = api.with_key("sk-ops").put("/admin/policy", content=text)
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "tenants.acme.keys[0]")
    assert "ACME_KEY, which is not set" in set_policy(api, text).stderr
    assert set_policy(api, text, ACME_KEY="sk-of-the-command").returncode == 0
    assert accepts(api, "sk-of-the-command") and not accepts(api, "sk-of-the-server")
