"""The other programs of a deployment, each on free loopback ports and stopped when its block ends."""

import json
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import httpx2

from harness.server import wait_for

PASSWORD = "open-sesame"


@dataclass
class Store:
    """What a replica needs to use a remote store."""

    url: str
    env: Mapping[str, str] = field(default_factory=dict)


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def _running(command: list[str], folder: Path, is_ready: Callable[[], bool], **settings: str) -> Iterator[None]:
    log = folder / "program.log"

    def has_started() -> bool:
        if process.poll() is not None:
            raise RuntimeError(f"{command[0]} exited:\n{log.read_text()}")
        try:
            return is_ready()
        except (OSError, httpx2.TransportError):
            return False

    env = {"PATH": os.environ["PATH"], "HOME": str(folder), "HF_HUB_OFFLINE": "1"} | settings
    with log.open("wb") as output:
        process = subprocess.Popen(command, cwd=folder, env=env, stdout=output, stderr=output)
    try:
        wait_for(has_started, command[0])
        yield
    finally:
        process.kill()
        process.wait()


@contextmanager
def redis(folder: Path) -> Iterator[Store]:
    [port] = free_ports(1)
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--requirepass", PASSWORD, "--save", ""]
    command += ["--maxmemory", "1gb", "--maxmemory-policy", "allkeys-lru"]
    with _running(command, folder, lambda: "Ready to accept connections" in (folder / "program.log").read_text()):
        yield Store(f"redis://:{PASSWORD}@127.0.0.1:{port}")


@contextmanager
def s3(folder: Path) -> Iterator[Store]:
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    keys = {"accessKey": "rekindle", "secretKey": PASSWORD}
    identity = {"name": "rekindle", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    command = ["weed", "server", "-ip=127.0.0.1", "-dir=.", "-master.telemetry=false", "-master.volumeSizeLimitMB=256"]
    command += ["-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-volume.max=20", "-volume.minFreeSpace=100MiB"]
    command += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"

    def takes_writes() -> bool:
        # A folder under /buckets is a bucket, and a first file makes its volumes.
        first_file = f"http://127.0.0.1:{ports['filer.port']}/buckets/cache/first"
        if not httpx2.put(first_file, content=bytes(4096), trust_env=False, timeout=60).is_success:
            return False
        # The gateway reports itself healthy some 20 seconds before its own first write ends.
        put = ["curl", "--silent", "--fail", "--noproxy", "*", "--max-time", "60", "--request", "PUT"]
        put += ["--aws-sigv4", "aws:amz:us-east-1:s3", "--user", f"rekindle:{PASSWORD}"]
        put += ["--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD", "--data-binary", "@-", f"{endpoint}/cache/second"]
        return subprocess.run(put, input=bytes(4096), check=False).returncode == 0

    # A young server makes further volumes only slowly, and writes wait for them.
    with _running(command, folder, takes_writes, WEED_MASTER_VOLUME_GROWTH_COPY_1="1"):
        env = {"AWS_ENDPOINT": endpoint, "AWS_ACCESS_KEY_ID": "rekindle", "AWS_SECRET_ACCESS_KEY": PASSWORD}
        yield Store("s3://cache/team", env | {"AWS_REGION": "us-east-1"})


@contextmanager
def router(folder: Path, model: str, event_sources: Mapping[str, str]) -> Iterator[httpx2.Client]:
    """vllm-router with its `kv_aware` policy. `event_sources` gives each replica's URL its KV events' address."""
    port, metrics_port = free_ports(2)
    command = [str(Path(sys.executable).with_name("vllm-router")), "--host", "127.0.0.1", "--port", str(port)]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(metrics_port)]
    command += ["--worker-urls", *event_sources, "--worker-startup-check-interval", "1"]
    command += ["--policy", "kv_aware", "--kv-event-model", model, "--kv-event-block-size", "64"]
    for url, events in event_sources.items():
        command += ["--kv-event-source", f"{url}={events}"]
    with (
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=180) as client,
        _running(command, folder, lambda: client.get("/health").is_success),
    ):
        yield client
