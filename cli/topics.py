"""`fairlane topics`: what a deployment needs of a cluster, for those who create it by hand."""

import shlex
from pathlib import Path
from typing import Any

import click

from ..broker.topics import Topics
from .flags import flag
from .service_flags import model_flag, partitions_flag, prefix_flag, served_name_flag
from .terminal import write_json

_OF_OUR_TOPICS = ["Read", "Write", "Describe", "DescribeConfigs"]


@click.command()
@model_flag
@served_name_flag
@prefix_flag
@partitions_flag
@flag("--replication-factor", "Copies of each topic.", type=click.IntRange(1), default=3)
@flag("--config", "A policy file, for its tenants' own topics.", type=click.Path(path_type=Path))
@click.option(
    "--principal", default="User:fairlane", show_default=True, help="Who Fairlane logs in as."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of commands.")
def topics(
    model: tuple[str, ...],
    served_model_name: tuple[str, ...],
    topic_prefix: str,
    partitions: int | None,
    replication_factor: int,
    config: Path | None,
    principal: str,
    as_json: bool,
) -> None:
    """Print the topics, settings and ACLs that a deployment needs, as commands for Kafka's tools.

    It contacts nothing. Give it the models and the prefix that the service will have.
    """
    from ..broker.backends.kafka_topics import settings_of
    from ..broker.policy_file import read_policy

    names, models = Topics(topic_prefix), list(served_model_name or model)
    needed = [
        {
            "name": each.name,
            "partitions": each.partitions or 1,
            "replication_factor": replication_factor,
            "configs": settings_of(each, replication_factor),
        }
        for each in names.needed_for(models, partitions or 1)
    ]
    rights = [("topic", each["name"], _OF_OUR_TOPICS) for each in needed]
    rights += [("group", names.worker_group(each), ["Read"]) for each in models]
    for tenant, settings in read_policy(config)[1].tenants.items() if config else ():
        if own := settings.topics:
            rights += [
                ("topic", own.requests, ["Read", "Describe"]),
                ("topic", own.results, ["Write", "Describe"]),
                ("group", names.tenant_group(tenant), ["Read"]),
            ]
    acls = [
        {"principal": principal, "resource": kind, "name": name, "operations": operations}
        for kind, name, operations in rights
    ]
    if as_json:
        write_json({"topics": needed, "acls": acls})
    else:
        click.echo("\n".join([*map(_creating, needed), *map(_allowing, acls)]))


def _creating(topic: dict[str, Any]) -> str:
    words = ["--create", "--topic", topic["name"], "--partitions", str(topic["partitions"])]
    words += ["--replication-factor", str(topic["replication_factor"])]
    words += [each for pair in topic["configs"].items() for each in ("--config", "=".join(pair))]
    return f'kafka-topics.sh --bootstrap-server "$BROKERS" {shlex.join(words)}'


def _allowing(acl: dict[str, Any]) -> str:
    words = ["--add", "--allow-principal", acl["principal"], f"--{acl['resource']}", acl["name"]]
    words += [word for each in acl["operations"] for word in ("--operation", each)]
    return f'kafka-acls.sh --bootstrap-server "$BROKERS" {shlex.join(words)}'
