"""`make test-s3`: the file store on a real S3 server. The name keeps it out of `make test`."""

import json

import fsspec
import pytest

from devkit.local import free_port, is_listening
from devkit.processes import Server
from fairlane.store.files import FileStore

from ..batching import ended, line, results, start, when
from ..deployment import Deployment, eventually


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    servers = ("master", "volume", "filer", "s3")
    ports = {f"{name}.{kind}": free_port() for name in servers for kind in ("port", "port.grpc")}
    keys = {"accessKey": "test", "secretKey": "test-secret"}
    identity = {"name": "test", "credentials": [keys], "actions": ["Admin"]}
    (tmp_path / "s3.json").write_text(json.dumps({"identities": [identity]}))
    command = ["weed", "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={tmp_path}"]
    command += ["-s3.config=s3.json", "-master.volumeSizeLimitMB=256", "-master.telemetry=false"]
    command += ["-s3.port.iceberg=0", *(f"-{name}={port}" for name, port in ports.items())]
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{ports['s3.port']}")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", keys["accessKey"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", keys["secretKey"])
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with Server(command, tmp_path) as server:
        server.wait_until(lambda: is_listening(ports["s3.port"]))
        fsspec.filesystem("s3").mkdir("fairlane")
        yield "s3://fairlane/files"


def test_a_batch_on_s3_survives_its_replica(tmp_path, tiny, kafka, bucket):
    flags = ["--kafka", kafka.address, "--files-url", bucket, "--lease-s", 4]
    with Deployment(tmp_path / "cluster", tiny, flags) as cluster:
        cluster.worker()
        first = cluster.api()
        # Above the size of one part of an upload.
        batch = start(first, [line(n, {"user": "x" * 10_000}) for n in range(2000)])
        when(first, batch, lambda b: b.request_counts.completed > 600)
        assert len(first.get(f"/v1/batches/{batch.id}/output").content.splitlines()) > 600
        first.server.process.kill()
        second = cluster.api()
        output, errors = results(second, ended(second, batch))
        assert (set(output), errors) == (set(map(str, range(2000))), {})
        files = second.openai.files
        assert [files.delete(each.id).deleted for each in files.list()] == [True] * 2
        store = FileStore(bucket)
        eventually(
            lambda: not fsspec.filesystem("s3", use_listings_cache=False).find(f"{bucket}/batches")
        )
        assert (list(files.list()), bool(store.marker)) == ([], True)
        assert not (cluster.folder / ".fairlane" / "files").exists()
