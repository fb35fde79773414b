"""The arithmetic that this CPU can do, and that a workload needs."""

import json
import subprocess
from pathlib import Path

_SOURCE = Path(__file__).with_suffix(".c")
_HEADERS = Path(__file__).parents[2] / "engine" / "layers" / "cpu"


def measure_gflops(folder: Path) -> float:
    flags = ["-O3", "-march=native", "-ffp-contract=fast", "-fopenmp", f"-I{_HEADERS}"]
    subprocess.run(["cc", *flags, _SOURCE, "-o", folder / "peak"], check=True)
    return max(float(subprocess.check_output([folder / "peak"])) for _ in range(3))


def gflop_per_output_token(model: Path, prompt: int, output: int) -> float:
    """Of the matrix products and attention, with the prompt's spread over the output."""
    config = json.loads((model / "config.json").read_text())
    hidden, tokens = config["hidden_size"], prompt + output - 1
    kv_width = hidden * config["num_key_value_heads"] // config["num_attention_heads"]
    per_token = 2 * hidden + 2 * kv_width + 3 * config["intermediate_size"] + tokens
    products = config["num_hidden_layers"] * tokens * per_token + output * config["vocab_size"]
    return 2 * hidden * products / output / 1e9
