"""The page's server: who may ask, what it answers, and `serve` as a process."""

import itertools
import json
import signal
import socket
import subprocess
import sys

import pytest
from ui_site import PREFIX, TOKEN, interrupted_edit, node, open_site, require

import perdure


@pytest.fixture(autouse=True)
def installed():
    require("starlette", "uvicorn", "httpx")


@pytest.fixture
def site(store):
    with open_site(store) as site:
        yield site


@pytest.fixture
def http(site):
    import httpx

    with httpx.Client(
        base_url=f"{site.url}api/", headers={"X-Perdure-Token": TOKEN}, trust_env=False
    ) as http:
        yield http


def get(http, path, **parameters):
    response = http.get(path, params=parameters)
    assert response.status_code == 200, response.text
    return response.json()


STRANGERS = [
    ({"X-Perdure-Token": ""}, 401),
    ({"X-Perdure-Token": TOKEN[:-1]}, 401),
    ({"X-Perdure-Token": "é".encode()}, 401),
    ({"X-Perdure-Token": "", "Cookie": f"token={TOKEN}"}, 401),
    ({"Origin": "http://elsewhere.example"}, 403),
    ({"Origin": "http://127.0.0.1:1"}, 403),
    ({"Origin": "null"}, 403),
    ({"Sec-Fetch-Site": "same-site"}, 403),
    ({"Host": "elsewhere.example", "Origin": "http://elsewhere.example"}, 403),
    ({"Host": "localhost.elsewhere.example"}, 403),
]


def test_a_stranger_reads_and_changes_nothing_on_any_route(site, http):
    from perdure.ui import api

    run = site.settled("private", node("a", "ask", prompt="private"))
    before = site.history(run)
    routes = api.routes(site.runtime)
    assert len(routes) > 10
    for route, (headers, status) in itertools.product(routes, STRANGERS):
        method = "POST" if "POST" in route.methods else "GET"
        given = {"run": "private"}
        response = http.request(method, route.path[1:], headers=headers, params=given, json=given)
        assert (response.status_code, "private" in response.text) == (status, False), (route.path, headers)
    assert site.history(run) == before
    assert http.post("cancel", json={"run": "private"}, headers={"Origin": site.origin}).status_code == 200
    assert site.call(run.snapshot).state == "CANCELLED"


def test_the_page_comes_with_a_strict_policy_and_only_from_its_own_folder(site, http):
    page = http.get(f"{site.origin}{PREFIX}", follow_redirects=True, headers={"X-Perdure-Token": ""})
    assert (page.status_code, str(page.url)) == (200, site.url)
    for response in (page, http.get("runs"), http.get("runs", headers={"X-Perdure-Token": ""})):
        policy = response.headers["Content-Security-Policy"]
        assert (
            "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy
        )
        assert "Access-Control-Allow-Origin" not in response.headers
    assert http.get(f"{site.url}%2e%2e/api.py").status_code == 404
    assert http.get("cancel", params={"run": "r"}).status_code == 405


@pytest.mark.anyio
async def test_a_host_names_its_own_hosts_and_may_pass_a_plain_client(store):
    import httpx

    from perdure.ui import create_app

    async with perdure.Client(store) as client:
        await client.start({"id": "g", "nodes": [node("a")]}, id="r")
        app = create_app(client, token=TOKEN, allowed_hosts=["Ops.example", "[::1]:8000"])
        async with httpx.AsyncClient(
            transport=httpx.ASGITransport(app), headers={"X-Perdure-Token": TOKEN}
        ) as http:
            hosts = {
                "ops.example": 200,
                "ops.example:81": 200,
                "[::1]:8000": 200,
                "[::1]:81": 403,
                "localhost": 403,
            }
            assert {host: (await http.get(f"http://{host}/api/runs")).status_code for host in hosts} == hosts
            details = await http.get("http://ops.example/api/node?run=r&node=a")
            assert "waits for a runtime" in details.json()["why"]


@pytest.mark.parametrize(
    "options",
    [
        {"token": ""},
        {"token": None},
        {"token": "two words"},
        {"token": TOKEN, "allowed_hosts": ["*"]},
        {"token": TOKEN, "allowed_hosts": ["https://ops.example"]},
        {"token": TOKEN, "allowed_hosts": []},
    ],
)
def test_settings_that_would_guard_nothing_are_refused(store, options):
    from perdure.ui import create_app

    with pytest.raises(perdure.UsageError, match=list(options)[-1]):
        create_app(perdure.Client(store), **options)


def test_bad_requests_name_their_cause_and_change_nothing(site, http):
    run = site.settled("r", node("a", "ask", prompt="How many?", kind="int"))
    [question] = site.call(run.snapshot).questions
    before, answer = site.history(run), {"run": "r", "question": question.id}
    for response, status, cause in [
        (http.get("run", params={"run": "nope"}), 404, 'no run "nope"'),
        (http.get("run"), 400, "`run`"),
        (http.get("run", params={"run": "r", "after": "9" * 30}), 400, "after"),
        (http.get("node", params={"run": "r", "node": "b[x"}), 404, "no node"),
        (http.get("revisions", params={"run": "r", "old": 1, "new": 7}), 404, "no revision 7"),
        (http.get("runs", params={"state": "asleep"}), 400, "unknown state"),
        (http.post("answer", content=b"{"), 400, "bad request"),
        (http.post("answer", content=b'{"run": "\xff"}'), 400, "bad request"),
        (http.post("answer", json={**answer, "json": "three"}), 400, "not JSON"),
        (http.post("answer", json={**answer, "json": '"3"'}), 400, "integer"),
        (http.post("answer", json={**answer, "json": "1" * (9 << 20)}), 413, "8 MiB"),
        (http.post("resume", json={"run": "r", "budgets": {}}), 400, "budgets"),
        (http.post("resolve", json={"run": "r", "node": "a", "how": "keep"}), 409, "nothing needs resolving"),
        (http.post("revise", json={"run": "r", "node": "a"}), 400, "dry run"),
        (http.post("preview", json={"run": "r"}), 409, "no proposal"),
    ]:
        assert response.status_code == status and cause in response.json()["error"], response.text
    assert site.history(run) == before


def test_runs_are_paged_and_an_unchanged_run_is_not_sent_again(site, http):
    runs = [site.start(f"r{number}", node("a")) for number in range(60)]
    seq = site.call(runs[0].wait).seq
    first = get(http, "runs")
    second = get(http, "runs", before=first["next"])
    assert (len(first["runs"]), second["next"]) == (50, None)
    assert sorted(run["id"] for run in first["runs"] + second["runs"]) == sorted(run.id for run in runs)
    assert get(http, "run", run="r0", after=seq) is None
    assert get(http, "run", run="r0", after=seq - 1)["state"] == "SUCCEEDED"


def test_the_inputs_shown_are_those_that_the_body_received(site, http):
    sources = {
        "literal": {"value": [2**53 + 1]},
        "input": {"input": "topic.0"},
        "part": {"node": "a", "path": "k"},
        "all": {"all": ["b", "a", "b"]},
        "first": {"first": ["bad", "b"]},
        "successes": {"successes": ["a", "bad"]},
        "outcomes": {"outcomes": ["a", "b"]},
    }
    run = site.settled(
        "r",
        node("a", value={"value": {"k": ["x", "y" * 5000]}}),
        node("b", value=2),
        node("bad", "fail", message="no"),
        {"id": "each", "action": "echo", "for_each": {"value": {"node": "a", "path": "k"}}},
        *(node(id, value=source) for id, source in sources.items()),
        input={"topic": ["sqlite"]},
    )
    nodes = site.call(run.snapshot).nodes
    for id in (*sources, "each", "each[1]"):
        details = get(http, "node", run="r", node=id)
        [given] = details["inputs"]
        assert json.loads(given["value"]) == json.loads(details["result"]) == nodes[id].result, id
    site.call(run.rollback, "each[1]")
    site.call(run.wait)
    assert json.loads(get(http, "node", run="r", node="each")["inputs"][0]["value"]) == nodes["each"].result


def test_a_huge_result_is_clipped_and_says_so(site, http):
    site.settled("r", node("a", value=["x" * 1000] * 1000))
    result = get(http, "node", run="r", node="a")["result"]
    assert len(result) < 101_000 and result.endswith("characters are shown)")


def test_the_inbox_finds_what_waits_while_other_branches_run(site, http):
    choice = {"rule": "ANY_SUCCESS", "nodes": ["a", "b"], "choose": True}
    others = [
        node("a"),
        node("b"),
        node("pick", after=[choice]),
        node("q", "ask", prompt="?"),
        node("s", "spend"),
    ]
    run = site.start("busy", node("long", "gated"), *others, budget={"tokens": 1})
    for kind, id in [("decided", "pick"), ("suspended", "q"), ("suspended", "s")]:
        site.until(run, kind, id)
    site.start("quiet", node("long", "gated"))
    [entry] = get(http, "inbox", state="RUNNING")["runs"]
    assert (entry["id"], [need["kind"] for need in entry["needs"]]) == (
        "busy",
        ["question", "choice", "budget"],
    )


def test_a_child_runs_question_is_in_the_inbox_once(site, http):
    run = site.settled("outer", node("d", "delegate"))
    [child] = site.call(run.snapshot).children
    assert [entry["id"] for entry in get(http, "inbox", state="WAITING")["runs"]] == [child]
    assert [need["run"] for need in get(http, "run", run="outer")["needs"]] == [child]


def test_a_rollback_is_refused_if_its_dry_run_is_out_of_date(site, http):
    run = site.start("r", node("a"), node("g", "gated", ["a"]), node("m", "mail", ["g"], text="hello"))
    site.until(run, "claimed", "g")
    asked = {"run": "r", "node": "a", "effects": "repeat"}
    stale = http.post("preview", json=asked).json()["seen"]
    site.open("g")
    site.call(run.wait)
    assert http.post("revise", json={**asked, "seen": stale}).status_code == 409
    seen = http.post("preview", json=asked).json()["seen"]
    assert [http.post("revise", json={**asked, "seen": seen}).status_code for _ in "12"] == [200, 409]
    assert (site.call(run.wait).revision, site.calls) == (2, ["hello", "hello"])


def test_the_open_effect_of_a_skipped_node_can_be_settled(site, http, tmp_path):
    run = interrupted_edit(site, tmp_path / "work")
    assert http.post("skip", json={"run": run.id, "node": "edit"}).status_code == 200
    site.call(run.wait)
    assert get(http, "inbox", state="WAITING")["runs"][0]["needs"] == [
        {"kind": "open_effect", "node": "edit"}
    ]
    said = {"run": run.id, "node": "edit", "how": "resume", "performed": [["mail", None]]}
    assert http.post("resolve", json=said).status_code == 200
    assert site.call(run.wait).open_effects == []


SERVE = """
import sys, anyio, perdure, perdure.ui
app = perdure.App()

@app.action
async def nap():
    print("started", flush=True)
    await anyio.sleep_forever()

perdure.ui.serve(sys.argv[1], port=0, app=app)
"""


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_serve_prints_its_url_runs_the_app_and_stops_cleanly(store, stop):
    import httpx

    async with perdure.Client(store) as client:
        run = await client.start({"id": "g", "nodes": [node("a", "nap")]}, id="r")
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", SERVE, store], **pipes) as server:
            try:
                printed, _ = sorted(server.stdout.readline().strip() for _ in "12")
                url, token = printed.split("#token=")
                assert url.startswith("http://127.0.0.1:") and len(token) >= 32
                assert httpx.get(f"{url}api/runs", trust_env=False).status_code == 401
                listed = httpx.get(f"{url}api/runs", headers={"X-Perdure-Token": token}, trust_env=False)
                assert [each["id"] for each in listed.json()["runs"]] == ["r"]
                server.send_signal(stop)
                assert "Traceback" not in server.communicate(timeout=60)[1]
            finally:
                server.kill()
        causes = [
            event.data["cause"] async for event in run.events(follow=False) if event.kind == "interrupted"
        ]
        assert causes == ["shutdown"]


def test_serve_refuses_a_taken_port_and_a_store_that_is_not_there(store):
    from perdure.ui import serve

    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(perdure.UsageError, match="in use"):
        serve(store, port=taken.getsockname()[1])
    with pytest.raises(perdure.StoreError):
        serve(store, port=0)
    assert not store.exists()


def test_without_the_extra_the_import_says_how_to_install_it():
    script = "import sys; sys.modules['starlette'] = None; import perdure.ui"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "PerdureError" in done.stderr and 'pip install ".[ui]"' in done.stderr
