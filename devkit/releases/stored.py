"""The parts of a sample that recording it and opening it share."""

import json
from contextlib import closing
from pathlib import Path
from typing import Any

from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer
from kafka.admin import ConfigResource, ConfigResourceType
from kafka.structs import TopicPartition

# Untyped, since pyright's bundled stubs describe kafka-python 2.
_Admin: Any = KafkaAdminClient
_STAMPS = "message.timestamp.type"
# It maps every byte to one character, and leaves JSON readable.
_AS_TEXT = "latin-1"


def write_model(folder: Path) -> Path:
    """Enough for the quick engine. Never change it: stored jobs hold digests of these bytes."""
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "decoder": {"type": "Fuse"},
        "model": {
            "type": "WordLevel",
            "vocab": {f"<{n}>": n for n in range(21_000)},
            "unk_token": "<0>",
        },
    }
    template = "{% for message in messages %}<1> {{ message.content }} <2> {% endfor %}"
    folder.mkdir(parents=True)
    for name, content in {
        "config.json": {"vocab_size": 21_000, "max_position_embeddings": 4096, "eos_token_id": 2},
        "tokenizer.json": tokenizer,
        "tokenizer_config.json": {"chat_template": template},
        "model.safetensors": "The quick engine reads no weights.",
    }.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def dump_topics(address: str, prefix: str) -> dict[str, Any]:
    """Each topic's own settings, and its records as (stamp in ms, key, value)."""
    topics = {}
    with closing(_Admin(bootstrap_servers=address)) as admin:
        for topic in sorted(each for each in admin.list_topics() if each.startswith(prefix)):
            found = admin.describe_configs([ConfigResource(ConfigResourceType.TOPIC, topic)])
            configs = {name: each["value"] for name, each in found["topic"][topic].items()}
            topics[topic] = {"configs": configs, "records": _read(address, topic)}
    return topics


def load_topics(address: str, topics: dict[str, Any], later_by_ms: int) -> None:
    """Keys, values and offsets are as they were. Stamps move, or Kafka would delete them all."""
    with closing(_Admin(bootstrap_servers=address)) as admin:
        # Only a topic of this type takes a stamp from its writer.
        wanted = {
            name: {"num_partitions": 1, "configs": topic["configs"] | {_STAMPS: "CreateTime"}}
            for name, topic in topics.items()
        }
        admin.create_topics(wanted, wait_for_metadata=True)
        with closing(KafkaProducer(bootstrap_servers=address)) as producer:
            for name, topic in topics.items():
                for offset, (stamp, key, value) in enumerate(topic["records"]):
                    key, value = key and key.encode(_AS_TEXT), value.encode(_AS_TEXT)
                    sent: Any = producer.send(name, value, key, timestamp_ms=stamp + later_by_ms)
                    assert sent.get(60).offset == offset
        admin.alter_configs(
            [
                ConfigResource(ConfigResourceType.TOPIC, name, topic["configs"])
                for name, topic in topics.items()
            ]
        )


def _read(address: str, topic: str) -> list[tuple[int, str | None, str]]:
    partition, records = TopicPartition(topic, 0), []
    with closing(KafkaConsumer(bootstrap_servers=address)) as consumer:
        consumer.assign([partition])
        consumer.seek(partition, 0)
        end = consumer.end_offsets([partition])[partition]
        while len(records) < end:
            for each in consumer.poll(timeout_ms=1000).get(partition, ()):
                assert each.offset == len(records)
                key = each.key and each.key.decode(_AS_TEXT)
                records.append((each.timestamp, key, each.value.decode(_AS_TEXT)))
    return records
