"""The install without torch: its list of requirements, and what runs in it."""

import csv
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from devkit.processes import Fairlane
from fairlane.cli import main as cli

from ..deployment import Api, Deployment

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

# None in `sys.modules` makes a package look absent, both to an import and to `find_spec`.
WITHOUT_TORCH = [
    sys.executable,
    "-c",
    "import sys; sys.modules.update(torch=None, transformers=None, matplotlib=None, pyarrow=None)\n"
    "from fairlane.cli.main import main; main()",
]
RUN = ["run", "in.csv", "-o", "out.csv", "--prompt", "{text}", "--max-tokens", "3"]


def without_torch(folder, *words, **env):
    (folder / "in.csv").write_text("text\nOne\nTwo\n")
    env = os.environ | {"HF_HUB_OFFLINE": "1"} | env
    command = [*WITHOUT_TORCH, *map(str, words)]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)


def test_the_list_is_every_dependency_but_the_four_heavy_ones():
    listed = re.findall(r"^[^#\n].*", (ROOT / "requirements-light.txt").read_text(), re.M)
    heavy = re.compile(r"(torch|transformers|matplotlib|pyarrow)\b")
    assert listed == [each for each in PROJECT["dependencies"] if not heavy.match(each)]


def test_the_light_image_has_the_full_ones_extras_and_is_not_the_default():
    stages = re.split(r"^FROM .* AS (\w+)$", (ROOT / "Dockerfile").read_text(), flags=re.M)
    stages = dict(zip(stages[1::2], stages[2::2], strict=True))
    assert list(stages)[-1] == "full"
    extras = re.search(r"/src\[(.*)\]", stages["full"])[1].split(",")
    wanted = {each for name in extras for each in PROJECT["optional-dependencies"][name]}
    assert wanted | {"/src/requirements-light.txt", "--no-deps"} <= set(stages["light"].split())
    assert "torch" not in stages["base"] + stages["light"]


@pytest.mark.parametrize(
    ("words", "alternative"),
    [
        (["serve"], "--upstream"),
        (["worker"], "--upstream"),
        (["worker", "--data-parallel-size", "0"], "--upstream"),
        (RUN, "--url"),
    ],
)
def test_asking_for_the_engine_says_what_to_install(tmp_path, words, alternative):
    # Had the model been looked for first, the complaint would be about that.
    done = without_torch(tmp_path, *words, "--model", "no/such/folder")
    (line,) = (done.stdout + done.stderr).splitlines()
    assert (done.returncode, "`pip install torch transformers`" in line) == (1, True), line
    assert line.endswith(alternative)
    assert [path.name for path in tmp_path.iterdir()] == ["in.csv"]


def test_asking_for_a_plot_says_what_to_install_before_the_run(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.setattr(sys, "argv", ["fairlane", "bench", "--plot", str(tmp_path / "a.png")])
    with pytest.raises(SystemExit, match="`pip install matplotlib`"):
        cli.main()


@pytest.mark.slow
def test_a_gateway_an_upstream_worker_and_a_run_need_no_torch(tmp_path, tiny):
    def answers(*flags, **env):
        done = without_torch(tmp_path, *RUN, *flags, **env)
        assert done.returncode == 0, done.stderr
        with (tmp_path / "out.csv").open(newline="") as file:
            return [row["answer"] for row in csv.DictReader(file)]

    with Deployment(tmp_path / "behind", tiny, []) as behind:
        upstream = behind.api(role="serve").server.url
        flags, where = behind.model_flags, {"folder": tmp_path / "front", "program": WITHOUT_TORCH}
        with (
            Fairlane("api", *flags, **where) as gateway,
            Fairlane("worker", *flags, "--upstream", upstream, **where) as worker,
            Api(gateway.ready()) as api,
        ):
            worker.ready()
            assert api.outcome(api.submit())["status"] == "completed"
            direct = answers("--url", upstream)
            assert len(direct) == 2 and answers("--url", gateway.url) == direct
        assert answers("--model", tiny, FAIRLANE_UPSTREAM=upstream) == direct
