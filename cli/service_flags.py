"""The flags of `serve`, `api` and `worker`. Each is also a FAIRLANE_* variable."""

from pathlib import Path

import click

from ..broker.topics import DEFAULT_PREFIX
from ..core.roster import LEASE_S, MIN_LEASE_S
from ..schemas.inference.scores import MAX_LOGPROB_VALUES
from ..schemas.partitions import MAX_PARTITIONS
from .flags import FILE, POSITIVE, URL, JsonObject, ListItem, Matching, flag, flag_group
from .settings import DEFAULT_MAX_BODY_BYTES, DEFAULT_MODEL

_ORIGIN = r"\*|[A-Za-z][A-Za-z0-9+.-]*://[^\s/?#@*]+/?"
_SERVER = r"\s*[^\s,/]+:\d{1,5}\s*"

model_flag = flag(
    "--model",
    "A hub name or a folder. Repeat it to serve several.",
    type=ListItem(),
    multiple=True,
    default=[DEFAULT_MODEL],
)
served_name_flag = flag(
    "--served-model-name", "The name that clients use.", type=ListItem(), multiple=True
)
prefix_flag = flag(
    "--topic-prefix",
    "Keeps deployments on one cluster apart.",
    type=Matching(r"[A-Za-z0-9._-]{0,100}", "at most 100 letters, digits, dots and dashes"),
    default=DEFAULT_PREFIX,
)
partitions_flag = flag(
    "--partitions",
    "The count for a new deployment. After that, `fairlane partitions` raises it. [1]",
    type=click.IntRange(1, MAX_PARTITIONS),
)
_ADDRESS = Matching(r"[^\s/]+:(\d{1,4}|[1-5]\d{4})", "HOST:PORT")

common_flags = flag_group(
    model_flag,
    served_name_flag,
    flag("--revision", "A branch, tag or commit of a hub model.", type=ListItem(), multiple=True),
    flag(
        "--chat-template",
        "A Jinja file to use in place of the model's template.",
        type=ListItem(),
        multiple=True,
        metavar="FILE",
    ),
    flag(
        "--lora-modules",
        "A LoRA adapter's folder or hub name, which clients ask for as NAME. Repeatable.",
        type=ListItem(),
        multiple=True,
        metavar="NAME=PATH",
    ),
    flag("--max-model-len", "Context in tokens; by default the model's.", type=click.IntRange(2)),
    flag(
        "--override-generation-config",
        "Settings to put over the model's generation config. A null drops one.",
        type=JsonObject(),
    ),
    flag(
        "--data-dir",
        "Holds the job view, and the log and file store unless they are elsewhere.",
        type=click.Path(file_okay=False, path_type=Path),
        default=".fairlane",
    ),
    flag(
        "--kafka",
        "Brokers. Without them the log is embedded in --data-dir.",
        type=Matching(f"{_SERVER}(,{_SERVER})*", "HOST:PORT[,HOST:PORT...]"),
        metavar="HOST:PORT[,...]",
    ),
    flag("--kafka-tls", "Connect with TLS. Any of the three files implies it.", is_flag=True),
    flag("--kafka-ca-file", "Certificates to trust, in place of the system's.", type=FILE),
    flag("--kafka-cert-file", "A client certificate, in PEM.", type=FILE),
    flag("--kafka-key-file", "Its private key, unless that is in the same file.", type=FILE),
    flag("--kafka-username", "Log in with SASL."),
    flag("--kafka-password", "Better given as FAIRLANE_KAFKA_PASSWORD, which `ps` does not show."),
    flag(
        "--kafka-oauth-token-url",
        "Log in with a token from here, by client credentials.",
        type=URL,
        metavar="URL",
    ),
    flag(
        "--kafka-oauth-token-file",
        "Log in with the token in this file, which may be renewed.",
        type=FILE,
    ),
    flag("--kafka-oauth-scope", "The scope to ask a token for."),
    flag(
        "--kafka-oauth-extension",
        "A SASL extension, such as logicalCluster=ID. Repeatable.",
        type=Matching(r"[A-Za-z]+=[!-~]+", "NAME=VALUE"),
        multiple=True,
        metavar="NAME=VALUE",
    ),
    flag(
        "--kafka-option",
        "Any other setting of kafka-python. Repeatable.",
        type=Matching(r"(?s).*", "NAME=VALUE"),
        multiple=True,
        metavar="NAME=VALUE",
    ),
    flag(
        "--kafka-sasl-mechanism",
        "How to log in. A --kafka-oauth flag implies OAUTHBEARER.",
        type=click.Choice(
            ["SCRAM-SHA-512", "SCRAM-SHA-256", "PLAIN", "OAUTHBEARER", "AWS_MSK_IAM"],
            case_sensitive=False,
        ),
        default="SCRAM-SHA-512",
    ),
    flag("--replication-factor", "For new topics. [the live brokers, up to 3]", type=POSITIVE),
    flag(
        "--lease-s",
        "If this process falls silent, others see to its jobs within this time.",
        type=click.IntRange(int(MIN_LEASE_S), 300),
        default=int(LEASE_S),
    ),
    prefix_flag,
    partitions_flag,
    flag("--files-url", "A folder or fsspec URL that every process shares."),
    flag("--config", "A policy file, watched for edits.", type=click.Path(path_type=Path)),
    flag("--allow-removing-keys", "Let --config go from some tenants to none.", is_flag=True),
    flag(
        "--upstream",
        "A server such as vLLM, SGLang or llama.cpp to use in place of the built-in engine.",
        type=URL,
        metavar="URL",
    ),
    flag(
        "--upstream-mode",
        "tokens sends token ids. chat sends messages, and the server applies its own template.",
        type=click.Choice(["tokens", "chat"]),
        default="tokens",
    ),
    flag(
        "--upstream-kind",
        "What the upstream is, if a proxy hides that. By default the server says.",
        type=click.Choice(["vllm", "sglang", "llamacpp", "ollama", "openai"]),
    ),
    flag("--upstream-api-key", "Better given as FAIRLANE_UPSTREAM_API_KEY."),
    flag(
        "--log-format",
        "json is one object a line.",
        type=click.Choice(["text", "json"]),
        default="text",
    ),
    flag(
        "--log-level",
        "warning leaves out the lines for each job, and debug adds those for a batch's rows.",
        type=click.Choice(["debug", "info", "warning"], case_sensitive=False),
        default="info",
    ),
    flag(
        "--otlp-traces-endpoint",
        "Send traces here over HTTP, as in http://127.0.0.1:4318/v1/traces.",
        type=URL,
        metavar="URL",
    ),
)

probe_flag = flag(
    "--probes",
    "Answer /health and /ready here.",
    type=_ADDRESS,
    metavar="HOST:PORT",
)

http_flags = flag_group(
    flag("--host", "The address to listen on.", default="127.0.0.1"),
    flag("--port", "0 picks a free one.", type=click.IntRange(0, 65535), default=8000),
    flag("--max-body-bytes", "The largest request.", type=POSITIVE, default=DEFAULT_MAX_BODY_BYTES),
    flag(
        "--max-buffered-bytes",
        "Memory for all bodies that have not yet become jobs. One tenant may use half.",
        type=POSITIVE,
        default=256 * 1024 * 1024,
    ),
    flag(
        "--body-timeout-s",
        "A body or an upload of which nothing arrives for this long is refused.",
        type=POSITIVE,
        default=30,
    ),
    flag(
        "--max-connections",
        "Requests and streams open at once, of all tenants.",
        type=POSITIVE,
        default=30_000,
    ),
    flag(
        "--peer-address",
        "Share the partitions with the other replicas that have one, and answer them here.",
        type=_ADDRESS,
        metavar="HOST:PORT",
    ),
    flag("--allow-open", "Listen beyond loopback even with no keys.", is_flag=True),
    flag(
        "--allowed-hosts",
        "A name, beyond localhost, that a service without keys answers to. Repeatable.",
        type=Matching(r" *[\w.-]+(:\d+)? *", "a host name such as llm.example.com", splitter=","),
        multiple=True,
        metavar="NAME",
    ),
    flag(
        "--accept-lost-keys",
        "For one start: go on although the log and the file store have lost keys.",
        is_flag=True,
    ),
    flag(
        "--allowed-media-domains",
        "A host that images may be fetched from. Without any, only inline images are read.",
        multiple=True,
        metavar="HOST",
    ),
    flag(
        "--max-logprobs",
        "The most alternatives for one token; -1 is the whole vocabulary.",
        type=click.IntRange(min=-1),
        default=-1,
    ),
    flag(
        "--max-logprob-values",
        "The most log probabilities in one reply.",
        type=POSITIVE,
        default=MAX_LOGPROB_VALUES,
    ),
    flag(
        "--reasoning-parser",
        "The format of thoughts. auto finds it in the chat template; none leaves them in the text.",
        default="auto",
        metavar="auto|none|NAME",
    ),
    flag(
        "--tool-call-parser",
        "The format of tool calls. auto finds it in the chat template.",
        default="auto",
        metavar="auto|NAME",
    ),
    flag(
        "--allowed-origins",
        "Let web pages from this origin call the API; * is any. Repeatable.",
        type=Matching(_ORIGIN, "* or an origin such as https://app.example.com", splitter=","),
        multiple=True,
        metavar="ORIGIN",
    ),
    flag(
        "--root-path",
        "The path under which a proxy offers the API.",
        type=Matching(r"(/[\w.~-]+)*/?", "a path such as /llm"),
        default="",
        metavar="PATH",
    ),
)

engine_flags = flag_group(
    flag(
        "--device",
        "CUDA when present, else the CPU.",
        type=Matching(r"auto|cpu|cuda(:\d{1,2})?", "auto, cpu, cuda or cuda:N"),
        default="auto",
    ),
    flag(
        "--dtype",
        "auto is float32 on the CPU and the checkpoint's own on CUDA.",
        type=click.Choice(["auto", "float32", "bfloat16", "float16"]),
        default="auto",
    ),
    flag(
        "--quantization",
        "Rounds wide weights at start-up, on the CPU. A quantized checkpoint needs no flag.",
        type=click.Choice(["none", "int8", "int4"]),
        default="none",
    ),
    flag(
        "--speculative",
        "auto checks guessed tokens in steps that have room. The output is the same.",
        type=click.Choice(["auto", "none"]),
        default="auto",
    ),
    flag(
        "--data-parallel-size",
        "Run this many workers: on CUDA, one for each GPU. 0 takes every GPU.",
        type=click.IntRange(0, 64),
        default=1,
    ),
    flag(
        "--enable-prefix-caching/--no-enable-prefix-caching",
        "Reuse the work on prompts that begin alike, within a tenant.",
        default=True,
    ),
    flag("--max-num-seqs", "Sequences in one step. [CPU: 64, CUDA: 256]", type=POSITIVE),
    flag("--max-num-batched-tokens", "Tokens in one step. [CPU: 120, CUDA: 4096]", type=POSITIVE),
    flag("--kv-cache-memory-bytes", "The KV cache's size. [CPU: 2 GiB]", type=POSITIVE),
    flag(
        "--kv-cache-dtype",
        "On CUDA, fp8 holds twice as many tokens as a 16-bit KV cache, a little less exactly.",
        type=click.Choice(["auto", "fp8"]),
        default="auto",
    ),
    flag(
        "--gpu-memory-utilization",
        "On CUDA, the KV cache fills the device up to this fraction.",
        type=click.FloatRange(0, 1, min_open=True),
        default=0.9,
    ),
    flag("--threads", "CPU threads for the engine; by default one a core.", type=POSITIVE),
    flag(
        "--step-timeout-s",
        "An engine that has work and finishes no step for this long is restarted.",
        type=POSITIVE,
        default=120,
    ),
    flag("--cpu-kernels/--no-cpu-kernels", "Use the native kernels where they fit.", default=True),
    flag("--cuda-kernels/--no-cuda-kernels", "Use the Triton kernels on CUDA.", default=True),
    flag("--enforce-eager", "Do without CUDA graphs.", is_flag=True),
)
