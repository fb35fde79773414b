"""A `fairlane serve` that lives as long as one `fairlane run`."""

import os
import re
import secrets
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ...schemas.errors import FatalError
from ...schemas.policy import OPEN_TENANT, hash_key

# Of the FAIRLANE_* variables, these would tie it to some other deployment.
_NOT_INHERITED = re.compile(
    r"FAIRLANE_(KAFKA.*|CONFIG|FILES_URL|HOST|LOG_FORMAT|SERVED_MODEL_NAME)"
)

_DATA, _LOG = "service", "service.log"

_PROGRAM = """
from fairlane.cli import main, siblings
siblings.stop_with_parent()
main.main()
"""


@contextmanager
def own_service(
    folder: Path, model_flags: list[str], role: str = "serve"
) -> Iterator[tuple[str, str]]:
    """Starts a service and yields its URL and key. Its state stays in `folder` for next time."""
    log, data = folder / _LOG, folder / _DATA
    key, policy = _key_in(data), data / "run-policy.toml"
    # Without a key, every user of the machine could read the prompts and the answers. The tenant
    # is that of a service without keys, whose batches an earlier release may have left here.
    policy.write_text(f'[tenants.{OPEN_TENANT}]\nkeys = ["{hash_key(key)}"]\n')
    flags = [*model_flags, "--port", "0", "--data-dir", str(data), "--config", str(policy)]
    env = {name: value for name, value in os.environ.items() if not _NOT_INHERITED.fullmatch(name)}
    with log.open("wb") as sink:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM, role, *flags],
            env=env,
            stdin=subprocess.PIPE,
            stdout=sink,
            stderr=sink,
            start_new_session=True,
        )
    try:
        while not (ready := re.search(r"is ready on (\S+)", log.read_text(errors="replace"))):
            if process.poll() is not None:
                last = (log.read_text(errors="replace") or "it exited").splitlines()[-1]
                raise FatalError(last.removeprefix("error: "))
            time.sleep(0.1)
        yield ready[1], key
    finally:
        process.terminate()
        process.communicate()


def _key_in(data: Path) -> str:
    """The service's key, which is made at its first start."""
    data.mkdir(mode=0o700, exist_ok=True)
    (path := data / "run-key").touch(0o600)
    if not (key := path.read_text()):
        path.write_text(key := secrets.token_urlsafe())
    return key


def delete_state(folder: Path) -> None:
    """Deletes what a stopped service has kept, which holds every prompt that it ran."""
    shutil.rmtree(folder / _DATA, ignore_errors=True)
    (folder / _LOG).unlink(missing_ok=True)
