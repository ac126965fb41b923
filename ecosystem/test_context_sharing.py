"""Named contexts that compete: servers for one folder, and requests for the memory of decoded contexts."""

import os
from concurrent.futures import ThreadPoolExecutor

from harness.server import wait_for
from test_contexts import MODEL, TEXT, complaint, ids, reply, user


def test_two_servers_on_one_folder_give_the_same_answers(launch, tmp_path):
    first, second = (launch(MODEL, "--threads", "1", "--context-dir", str(tmp_path / "new")) for _ in range(2))
    context = first.post("/v1/contexts", text=TEXT)
    path = f"/v1/contexts/{context['id']}"
    assert second.http.get(path).json() == context
    assert reply(second, "When?", context=context["id"])[0] == reply(first, "When?", context=context["id"])[0]
    other = second.post("/v1/contexts", context=context["id"], messages=[user("When?")])
    assert ids(first) == ids(second) == [context["id"], other["id"]]

    assert second.http.delete(path).json()["deleted"]
    asking = {"context": context["id"], "messages": [user("When?")]}
    complaint(first.http.post("/v1/chat/completions", json=asking), 404, "context")
    for method, ending in [("GET", ""), ("GET", "/file"), ("DELETE", "")]:
        complaint(first.http.request(method, path + ending), 404, "context")
    for server in (first, second):
        status = server.http.get("/status").json()["contexts"]
        assert (ids(server), status["count"], status["bytes"]) == ([other["id"]], 1, other["bytes"])

    with ThreadPoolExecutor(2) as pool:
        deletions = pool.map(lambda server: server.http.delete(f"/v1/contexts/{other['id']}"), (first, second))
        assert sorted(response.status_code for response in deletions) == [200, 404]


def test_two_servers_on_one_folder_share_one_limit(launch, tmp_path):
    flags = ("--threads", "1", "--context-dir", str(tmp_path), "--context-storage", "4MiB")
    servers = [launch(MODEL, *flags) for _ in range(2)]
    first = servers[0].post("/v1/contexts", text=TEXT)
    file = servers[0].http.get(f"/v1/contexts/{first['id']}/file").content
    with ThreadPoolExecutor(8) as pool:
        made = list(pool.map(lambda n: servers[n % 2].http.post("/v1/contexts", json={"text": TEXT}), range(16)))
    fitting = (4 << 20) // len(file)
    assert sorted(response.status_code for response in made) == [200] * (fitting - 1) + [413] * (17 - fitting)
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) == fitting * len(file)
    complaint(servers[1].http.post("/v1/contexts/import", content=iter([file])), 413)
    servers[0].http.delete(f"/v1/contexts/{first['id']}")
    assert servers[1].http.post("/v1/contexts/import", content=file).is_success


def test_a_server_lists_the_folder_again_only_after_a_change_that_is_not_its_own(launch, tmp_path):
    server = launch(MODEL, "--threads", "1", "--context-dir", str(tmp_path))

    def store():
        return server.post("/v1/contexts", text="Note.", method="text")["id"]

    server.http.delete(f"/v1/contexts/{store()}")
    kept = [store()]
    # Only a listing can find a file that is added behind the folder's modification time.
    [file], before, hidden = tmp_path.glob("*.ctx"), tmp_path.stat(), f"ctx_{0:032x}"
    os.link(file, tmp_path / file.name.replace(kept[0], hidden))
    os.utime(tmp_path, ns=(before.st_atime_ns, before.st_mtime_ns))
    kept += [store() for _ in range(5)]
    server.http.delete(f"/v1/contexts/{kept.pop()}").raise_for_status()
    assert set(ids(server)) == set(kept)
    os.utime(tmp_path)
    assert set(ids(server)) == {*kept, hidden}


def test_a_request_on_a_ready_context_passes_one_that_waits_for_memory(launch):
    # The memory for decoded contexts holds one of the two long ones, and the short one beside it.
    server = launch(MODEL, "--threads", "1", "--cache-device", "20MiB", "--cache-disk", "0")
    texts = ["A" + TEXT * 6, "B" + TEXT * 6, "Short."]
    busy, starved, short = (server.post("/v1/contexts", text=text)["id"] for text in texts)
    fields = {"context": busy, "ignore_eos": True}
    stream = server.chat("Go on.", n=12, temperature=1, stream=True, extra_body=fields)
    next(stream)

    def waiting():
        return server.http.get("/status").json()["requests"]["waiting"]

    server.wait_for_metrics(lambda metrics: metrics("num_requests_running") == 12, "every choice to run")
    with ThreadPoolExecutor(1) as pool, stream:
        waiter = pool.submit(reply, server, "When?", context=starved)
        wait_for(waiting, "the request to be counted", 10)
        for context in (busy, short):
            reply(server, "When?", context=context)
        assert (waiting(), server.metrics()("num_requests_waiting"), waiter.done()) == (1, 1, False)
    assert waiter.result()[1].completion_tokens > 0
    assert waiting() == 0
