"""Remote stores under the least permissions that docs/cache.md lists, and under fewer."""

import json
import os
import subprocess

import pytest
from harness import mock_s3, programs
from harness.checks import output_of
from harness.scripted import FIXTURES
from harness.server import WAIT_SECONDS

S3 = "s3://bucket/team"


@pytest.fixture
def rekindle(tmp_path):
    """Runs the program with a remote store and no other tier, and none of the caller's AWS settings."""

    def run(url, env, *arguments):
        own = {"HOME": str(tmp_path), "HF_HUB_OFFLINE": "1", "REKINDLE_CACHE_REMOTE": url, "REKINDLE_CACHE_DISK": "0"}
        command = [os.environ["REKINDLE_BIN"], *arguments]
        return subprocess.run(command, env=own | env, capture_output=True, text=True, timeout=WAIT_SECONDS, check=False)

    return run


@pytest.fixture
def ask(rekindle, tmp_path):
    """Asks about one document in a new process, and returns how much of the prompt was cached, and the warnings."""
    document = tmp_path / "document.txt"
    document.write_text("".join(f"Line {line} says that the café opens at seven.\n" for line in range(10)))

    def run(url, env):
        flags = ("--model", FIXTURES / "qwen3", "--threads", "1", "--max-tokens", "1", "--cache-always-load", "--json")
        result = rekindle(url, env, "ask", document, "When?", *flags)
        assert result.returncode == 0 and "panicked" not in result.stderr, result.stderr
        reply = json.loads(result.stdout)
        cached = {0: "nothing", reply["prompt_tokens"] - 1: "all"}.get(reply["cached_tokens"], "some")
        return cached, [line for line in result.stderr.splitlines() if "remote cache" in line]

    return run


def test_s3_needs_no_permission_to_list_but_for_clearing(ask, rekindle):
    with mock_s3.bucket("s3:GetObject", "s3:PutObject") as bucket:
        assert ask(S3, bucket.env) == ("nothing", [])
        assert ask(S3, bucket.env) == ("all", [])
        clearing = rekindle(S3, bucket.env, "cache", "clear", "--remote")
        assert clearing.returncode == 1 and "s3:ListBucket" in clearing.stderr, clearing.stderr


def test_a_replica_that_may_only_load_uses_what_others_store(ask):
    with mock_s3.bucket("s3:GetObject") as bucket:
        cached, [warning] = ask(S3, bucket.env)
        assert cached == "nothing" and "s3:PutObject" in warning
        bucket.allowed.add("s3:PutObject")
        ask(S3, bucket.env)
        bucket.allowed.remove("s3:PutObject")
        assert ask(S3, bucket.env)[0] == "all"


def test_credentials_that_may_not_read_are_not_taken_for_an_empty_bucket(ask):
    with mock_s3.bucket("s3:PutObject") as bucket:
        cached, [warning] = ask(S3, bucket.env)
        assert cached == "nothing" and "s3:GetObject" in warning


@pytest.mark.parametrize(
    ("variable", "code"), [("AWS_ACCESS_KEY_ID", "InvalidAccessKeyId"), ("AWS_SESSION_TOKEN", "InvalidToken")]
)
def test_wrong_credentials_give_a_warning_that_does_not_show_them(ask, variable, code):
    with mock_s3.bucket("s3:GetObject", "s3:PutObject") as bucket:
        cached, warnings = ask(S3, bucket.env | {variable: "hunter2"})
        assert cached == "nothing" and not bucket.objects
        assert "cannot be read" in warnings[0] and code in warnings[0] and "hunter2" not in "".join(warnings)


def test_a_line_break_after_a_secret_is_not_part_of_it(ask):
    with mock_s3.bucket("s3:GetObject", "s3:PutObject", "s3:ListBucket") as bucket:
        assert ask(S3, {name: f"{value}\n" for name, value in bucket.env.items()}) == ("nothing", [])
        assert ask(S3, bucket.env) == ("all", [])


def test_a_real_s3_server_that_refuses_the_signature_gives_the_warning(ask, tmp_path):
    with programs.s3(tmp_path) as store:
        cached, warnings = ask(store.url, store.env | {"AWS_SECRET_ACCESS_KEY": "wrong"})
        assert cached == "nothing" and "SignatureDoesNotMatch" in warnings[0]


def test_redis_needs_only_the_documented_commands(ask, rekindle, tmp_path):
    with programs.redis(tmp_path) as store:
        port = store.url.rpartition(":")[2]
        url = f"redis://replica:{programs.PASSWORD}@127.0.0.1:{port}/1"

        def allow(*rules):
            client = ("redis-cli", "-h", "127.0.0.1", "-p", port)
            env = {"PATH": os.environ["PATH"], "REDISCLI_AUTH": programs.PASSWORD}
            assert output_of(*client, "ACL", "SETUSER", "replica", *rules, env=env) == "OK\n"

        allow("on", f">{programs.PASSWORD}", "~rekindle:*", "+select", "+getrange", "+set")
        assert ask(url, {}) == ("nothing", [])
        assert ask(url, {}) == ("all", [])
        allow("-set")
        assert ask(url, {})[0] == "all"
        allow("+set", "+scan", "+unlink")
        assert rekindle(url, {}, "cache", "clear", "--remote").returncode == 0
        assert ask(url, {}) == ("nothing", [])
