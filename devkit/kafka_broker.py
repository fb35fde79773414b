"""A real single-node Apache Kafka on 127.0.0.1, run from Apache's jars on Maven Central."""

import base64
import hashlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Self

from .local import CACHE, free_port, is_listening, stop

_POM = Path(__file__).with_name("kafka-pom.xml")
_PACKAGES = {"java": "default-jre-headless", "mvn": "maven"}


def _require(program: str) -> None:
    if shutil.which(program):
        return
    if os.geteuid() != 0 or not shutil.which("apt-get"):
        raise RuntimeError(f"`{program}` is missing: a local Kafka needs Java 17+ and Maven")
    subprocess.run(["apt-get", "update", "-qq"], check=True)
    subprocess.run(["apt-get", "install", "-qqy", _PACKAGES[program]], check=True)


def _jars() -> Path:
    folder = CACHE / f"kafka-{hashlib.sha256(_POM.read_bytes()).hexdigest()[:12]}"
    if not folder.exists():
        _require("mvn")
        print("Fetching Kafka's jars with Maven (once)", file=sys.stderr)
        CACHE.mkdir(parents=True, exist_ok=True)
        partial = Path(tempfile.mkdtemp(dir=CACHE))
        goal = ["dependency:copy-dependencies", f"-DoutputDirectory={partial}"]
        subprocess.run(["mvn", "-q", "-B", "-f", str(_POM), *goal], check=True)
        partial.rename(folder)
    return folder


class KafkaBroker:
    """Starts empty. Between `kill` and `start` it keeps its data; leaving the block deletes it."""

    def __init__(self, port: int | None = None) -> None:
        self.port = port or free_port()
        self.address = f"127.0.0.1:{self.port}"

    def __enter__(self) -> Self:
        if is_listening(self.port):
            raise RuntimeError(f"port {self.port} is in use")
        _require("java")
        self._java = ["java", "-Xmx512m", "-XX:+UseSerialGC", "-cp", f"{_jars()}/*"]
        self._folder = Path(tempfile.mkdtemp(prefix="fairlane-kafka-"))
        self._properties = self._folder / "server.properties"
        self._properties.write_text(self._settings(free_port()))
        cluster_id = base64.urlsafe_b64encode(b"\0" + os.urandom(15)).decode().rstrip("=")
        storage = ["kafka.tools.StorageTool", "format", "-t", cluster_id, "-c", self._properties]
        subprocess.run([*self._java, *storage], check=True, stdout=subprocess.DEVNULL)
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        shutil.rmtree(self._folder)

    def start(self) -> None:
        output = self._folder / "output.log"
        with output.open("wb") as sink:
            self.process = subprocess.Popen(
                [*self._java, "kafka.Kafka", self._properties], stdout=sink, stderr=sink
            )
        deadline = time.monotonic() + 120
        while not is_listening(self.port):
            if self.process.poll() is not None or time.monotonic() > deadline:
                stop(self.process)
                raise RuntimeError(f"Kafka did not start: {output.read_text()[-2000:]}")
            time.sleep(0.1)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def _settings(self, controller_port: int) -> str:
        settings = {
            "process.roles": "broker,controller",
            "node.id": 1,
            "controller.quorum.voters": f"1@127.0.0.1:{controller_port}",
            "controller.listener.names": "CONTROLLER",
            "listeners": f"PLAINTEXT://{self.address},CONTROLLER://127.0.0.1:{controller_port}",
            "advertised.listeners": f"PLAINTEXT://{self.address}",
            "log.dirs": self._folder / "data",
            "offsets.topic.num.partitions": 1,
            "offsets.topic.replication.factor": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
            "group.initial.rebalance.delay.ms": 0,
        }
        return "".join(f"{name}={value}\n" for name, value in settings.items())


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with KafkaBroker(int(sys.argv[1])) as broker:
            print(f"Kafka is ready on {broker.address}. Ctrl-C stops and erases it.", flush=True)
            broker.process.wait()
            sys.exit("error: Kafka exited")
    except RuntimeError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        pass


if __name__ == "__main__":
    main()
