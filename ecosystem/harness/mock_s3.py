"""An S3 endpoint on loopback that enforces IAM permissions as AWS does, which SeaweedFS does not."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

ACCESS_KEY = "rekindle"
SESSION_TOKEN = "secret-session-token"


@dataclass
class Bucket:
    """A test may change `allowed` at any time. `env` is what a replica needs to reach the bucket."""

    allowed: set[str]
    env: dict[str, str] = field(default_factory=dict)
    objects: dict[str, bytes] = field(default_factory=dict)


class _Server(ThreadingHTTPServer):
    request_queue_size = 64
    bucket: Bucket


class _Handler(BaseHTTPRequestHandler):
    server: _Server

    def do_GET(self) -> None:
        bucket = self.server.bucket
        if "list-type=" in self.path:
            if self._may("s3:ListBucket"):
                self._send(200, b"<ListBucketResult/>")
        elif self.path in bucket.objects:
            if self._may("s3:GetObject"):
                self._send(200, bucket.objects[self.path])
        # Only those who may list the bucket learn that a key is missing.
        elif self._may("s3:ListBucket"):
            self._refuse(404, "NoSuchKey")

    def do_PUT(self) -> None:
        body = self.rfile.read(int(self.headers["content-length"]))
        if self._may("s3:PutObject"):
            self.server.bucket.objects[self.path] = body
            self._send(200, b"")

    def _may(self, action: str) -> bool:
        """Sends the refusal if the request may not take `action`."""
        if f"Credential={ACCESS_KEY}/" not in self.headers["authorization"]:
            self._refuse(403, "InvalidAccessKeyId")
        elif (token := self.headers["x-amz-security-token"]) != SESSION_TOKEN:
            self._refuse(400, "InvalidToken", f"<Token-0>{token}</Token-0>")
        elif action not in self.server.bucket.allowed:
            self._refuse(403, "AccessDenied")
        else:
            return True
        return False

    def _refuse(self, status: int, code: str, details: str = "") -> None:
        self._send(status, f"<Error><Code>{code}</Code><Message>Refused</Message>{details}</Error>".encode())

    def _send(self, status: int, body: bytes) -> None:
        self.send_response(status)
        self.send_header("content-length", str(len(body)))
        self.send_header("etag", '"0"')
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        pass


@contextmanager
def bucket(*allowed: str) -> Iterator[Bucket]:
    with _Server(("127.0.0.1", 0), _Handler) as server:
        env = {"AWS_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "AWS_SESSION_TOKEN": SESSION_TOKEN}
        env |= {"AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": "secret-key"}
        server.bucket = Bucket(set(allowed), env)
        Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.bucket
        finally:
            server.shutdown()
