"""The layout, the packages that are built from it, and the deployment files."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from devkit.local import free_port
from devkit.processes import Fairlane, Server, answers

from ..deployment import Api, text_of

ROOT = Path(__file__).parents[2]
LAYERS = [
    ["schemas"],
    ["core"],
    ["broker", "store", "text", "telemetry"],
    ["engine", "protocols", "tables"],
    ["table_runner"],
    ["api", "consumers", "client"],
    ["batches"],
    ["bench"],
    ["cli"],
]
PACKAGES = [name for layer in LAYERS for name in layer]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_imports_point_one_way():
    level = {name: index for index, layer in enumerate(LAYERS) for name in layer}
    for package in PACKAGES:
        for path in (ROOT / package).rglob("*.py"):
            depth = len(path.relative_to(ROOT).parts)
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.ImportFrom) and node.level == depth:
                    assert level[node.module.partition(".")[0]] < level[package], path


def test_every_library_that_is_imported_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = [*project["dependencies"], *project["optional-dependencies"]["otel"]]
    # torch brings the Triton that fits it.
    declared = {canonicalize_name(Requirement(each).name) for each in wanted} | {"triton"}
    owners, imported = packages_distributions(), set()
    for path in (each for package in PACKAGES for each in (ROOT / package).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {each.name.partition(".")[0] for each in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    libraries = imported - sys.stdlib_module_names - {"_typeshed"}
    undeclared = (
        n for n in libraries if declared.isdisjoint(map(canonicalize_name, owners.get(n, ())))
    )
    assert sorted(undeclared) == []


def test_an_image_gets_the_package_and_nothing_else_from_the_checkout():
    _, everything, *patterns = (ROOT / ".dockerignore").read_text().splitlines()
    assert everything == "*" and all(each.startswith("!") for each in patterns)
    found = [path for each in patterns for path in ROOT.glob(each[1:])]
    copied = {each for path in found for each in (path, *path.glob("*")) if each.is_file()}
    packaged = {each for name in PACKAGES for each in (ROOT / name).rglob("*.*")}
    assert {each.name for each in copied ^ packaged if each.suffix != ".pyc"} == {
        *("pyproject.toml", "constraints.txt", "requirements-light.txt", "README.md", "LICENSE")
    }


def test_compose_publishes_only_the_api_and_only_on_loopback():
    files = [yaml.safe_load(each.read_text()) for each in ROOT.glob("docker-compose*.yml")]
    services = [service for each in files for service in each["services"].values()]
    assert [port for each in services for port in each.get("ports", ())] == ["127.0.0.1:8000:8000"]


@pytest.mark.slow
def test_the_engine_needs_only_torch_and_transformers():
    blocked = ["pydantic", "msgspec", "fastapi", "kafka", "sortedcontainers", "llguidance"]
    script = f"import sys; sys.modules.update(dict.fromkeys({blocked}))\n"
    script += "import fairlane.engine.process.__main__, fairlane.engine.models.loader"
    assert run(sys.executable, "-c", script + "; print('ok')") == "ok\n"


def test_the_benchmarks_load_as_make_runs_them():
    command = re.search(r"\$\(BIN\)/python (.*) \$\(PARTS\)", (ROOT / "Makefile").read_text())[1]
    done = subprocess.run([sys.executable, *command.split(), "x"], cwd=ROOT, capture_output=True)
    assert done.stderr.startswith(b"error: no part named x")


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A git repository of the working tree as it is now."""
    folder = tmp_path_factory.mktemp("checkout")
    for name in PACKAGES:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "All"]):
        run("git", *command, cwd=folder)
    return folder


@pytest.mark.real_model
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_the_main_job_outside_the_checkout(source, checkout, tmp_path, tiny):
    requirement = f"git+file://{checkout}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, checkout)
        (requirement,) = tmp_path.glob("*.whl")
        packed = {
            name for name in zipfile.ZipFile(requirement).namelist() if "dist-info" not in name
        }
        tracked = run("git", "ls-files", *PACKAGES, cwd=checkout).split()
        assert packed == {f"fairlane/{name}" for name in tracked}

    # The dependencies are borrowed by path, which leaves out this checkout's editable install.
    python = tmp_path / "env" / "bin" / "python"
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement)
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(str(Path(pytest.__file__).parents[1]))
    where = run(python, "-c", "import fairlane.api as a; print(a.__file__)", cwd=tmp_path)
    assert Path(where).is_relative_to(packages)

    program = python.with_name("fairlane")
    with Fairlane("serve", "--model", tiny, folder=tmp_path / "work", program=[program]) as server:
        api = Api(server.ready())
        assert text_of(api.outcome(api.submit()))
        assert "native kernels" in server.output


@pytest.mark.real_model
def test_the_compose_files_commands_serve_the_readmes_example(tmp_path, kafka, unique):
    """With the default model. Only addresses and paths are changed from the container's."""
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    entrypoint = json.loads(re.search(r"ENTRYPOINT (.*)", (ROOT / "Dockerfile").read_text())[1])
    port = free_port()

    def start(name):
        service = services[name]
        env = {k: re.sub(r"\$\{\w+:-(.*)\}", r"\1", v) for k, v in service["environment"].items()}
        assert (
            f"://{env['FAIRLANE_KAFKA']}"
            in services["kafka"]["environment"]["KAFKA_ADVERTISED_LISTENERS"]
        )
        assert f"files:{env['FAIRLANE_FILES_URL']}" in service["volumes"]
        env |= {
            "FAIRLANE_KAFKA": kafka.address,
            "FAIRLANE_FILES_URL": str(tmp_path / "files"),
            "FAIRLANE_TOPIC_PREFIX": unique,
            "FAIRLANE_PORT": str(port),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        }
        command = [part.replace("0.0.0.0", "127.0.0.1") for part in service["command"]]
        return Server([*entrypoint, *command], tmp_path / name, env)

    with start("api") as api, start("worker") as worker:
        api.wait_until(lambda: answers(f"http://127.0.0.1:{port}/ready"))
        worker.wait_until(lambda: "is ready" in worker.output)
        probe = services["api"]["healthcheck"]["test"][-1]
        run(sys.executable, "-c", probe.replace("8000", str(port)))
        example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
        printed = run(sys.executable, "-c", example.replace("8000", str(port)))
        assert printed == "The capital of France is Paris.\n"
        assert "WARNING" not in api.output + worker.output
