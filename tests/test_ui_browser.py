"""The page in real Chromium, mounted under a prefix, in front of a live runtime."""

import re
from urllib.parse import urlencode

import pytest
from ui_site import TOKEN, chromium, interrupted_edit, node, open_site

PATIENCE_MILLISECONDS = 30_000


def expect(locator):
    import playwright.sync_api

    playwright.sync_api.expect.set_options(timeout=PATIENCE_MILLISECONDS)
    return playwright.sync_api.expect(locator)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def site(store):
    with open_site(store) as site:
        yield site


@pytest.fixture
def page(browser, site):
    """In every test the page must raise nothing, keep to its policy, and ask only its own server."""
    page, faults = browser.new_page(viewport={"width": 1280, "height": 800}), []
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
    page.on("request", lambda request: request.url.startswith(site.url) or faults.append(request.url))
    page.visit = lambda **place: page.goto(f"{site.url}#{urlencode({'token': TOKEN, **place})}")
    yield page
    page.close()
    assert faults == []


def box(page, id):
    return page.locator(".box").filter(has=page.get_by_text(id, exact=True))


def press(place, name):
    place.get_by_role("button", name=name, exact=True).click()


def test_watch_a_run_live_answer_resolve_and_roll_back(site, page, tmp_path):
    run = interrupted_edit(
        site,
        tmp_path / "work",
        node("build", "gated", value="compiling"),
        node("approve", "ask", ["build", "edit"], prompt="Ship it?"),
        node("announce", "mail", ["approve"], text="shipped"),
    )
    page.visit()
    page.get_by_role("link", name="release").click()
    expect(box(page, "build")).to_have_class(re.compile("RUNNING"))
    box(page, "build").click()
    expect(page.locator("aside section", has_text="Streamed")).to_contain_text("compiling")
    running = box(page, "build").evaluate("box => getComputedStyle(box).borderColor")
    site.open("build")
    expect(box(page, "build")).to_have_class(re.compile("SUCCEEDED"))
    expect(box(page, "build")).not_to_have_css("border-color", running)
    expect(page.locator(".why")).to_contain_text("attempt 2 returned")

    page.locator("#to-inbox").click()
    press(page, "Review and resolve…")
    expect(page.locator("dialog .minus")).to_have_text("-retries = 3")
    expect(page.locator("dialog .plus")).to_have_text("+retries = 5")
    page.get_by_label("Restore").check()
    press(page, "Resolve")
    expect(page.get_by_role("alert").filter(has_text="say whether")).to_be_visible()
    page.get_by_label("It did not happen").check()
    press(page, "Resolve")
    expect(page.locator(".prompt")).to_have_text("Ship it?")
    press(page, "Yes")
    assert site.call(run.result) == {"announce": "message 3"}
    assert (tmp_path / "work" / "settings.toml").read_text().endswith("done\n")
    expect(page.get_by_text("Nothing waits for you")).to_be_visible()

    page.visit(run="release", node="edit")
    press(page, "Roll back…")
    expect(page.locator("dialog section", has_text="files taken back").locator("code")).to_have_text(["edit"])
    press(page, "Go back")
    box(page, "announce").click()
    expect(page.locator("aside section", has_text="Receipts")).to_contain_text("message 3")
    box(page, "approve").click()
    expect(page.locator("aside h2")).to_have_text("approve")
    press(page, "Roll back…")
    expect(page.locator("dialog section", has_text="Run again").first.locator("code")).to_have_text(
        ["approve", "announce"]
    )
    page.get_by_label("Compensate").check()
    expect(page.locator("dialog")).to_contain_text("they have no undo")
    expect(page.get_by_role("button", name="Roll back", exact=True)).to_be_disabled()
    page.get_by_label("Reuse").check()
    assert site.call(run.snapshot).revision == 1
    press(page, "Roll back")
    press(page.locator("aside"), "No")
    assert site.call(run.result) == {"announce": "message 3"}
    assert site.calls == ["slow", "slow", "shipped"]

    page.get_by_role("link", name="revisions").click()
    expect(page.locator(".revisions")).to_contain_text("roll back approve")
    expect(page.locator(".change", has_text="approve").locator("pre")).to_have_text(["true", "false"])
    page.get_by_role("link", name="timeline").click()
    bars = page.locator("a.line", has_text="build").locator("i")
    expect(bars).to_have_class(["INTERRUPTED", "SUCCEEDED"])


def test_the_inbox_chooses_resumes_cancels_and_keeps_what_was_typed(site, page):
    choice = {"rule": "ANY_SUCCESS", "nodes": ["a", "b"], "choose": True}
    parents = node("a", value="first"), node("b", value="second")
    chosen = site.settled("pick", *parents, node("c", after=[choice], value={"first": ["a", "b"]}))
    paid = site.settled("pay", node("s", "spend"), budget={"tokens": 50})
    counted = site.settled("count", node("n", "ask", prompt="Which?", kind="list"))
    page.visit(view="inbox")
    answer = page.get_by_label("Answer")
    answer.fill("[1, two]")
    press(page, "Answer")
    expect(page.get_by_role("alert").filter(has_text="not JSON")).to_be_visible()

    press(page, "Choose b")
    assert site.call(chosen.result) == {"c": "second"}
    page.get_by_label("Limit of tokens").fill("100")
    press(page, "Set limits and resume")
    assert site.call(paid.result) == {"s": "paid"}
    doomed = site.settled("doomed", node("q", "ask", prompt="Really?"))
    press(page.locator(".group", has_text="doomed"), "Cancel run…")
    press(page, "Cancel the run")
    expect(page.locator(".group")).to_have_count(1)
    assert site.call(doomed.snapshot).state == "CANCELLED"

    expect(answer).to_have_value("[1, two]")
    answer.fill(f"[{2**53 + 1}]")
    press(page, "Answer")
    assert site.call(counted.result) == {"n": [2**53 + 1]}


def test_a_repairers_proposal_is_reviewed_and_applied(site, page):
    @site.app.repairer
    async def repair(failure):
        return failure.patch({"op": "update", "nodes": [node("m", "mail", text="hello")]})

    site.restart()
    run = site.settled("r", node("m", "mail", text="hello", then="fail"))
    page.visit(run="r")
    press(page, "Review the proposal…")
    expect(page.locator("dialog pre")).to_contain_text('"op": "update"')
    page.get_by_label("Reuse").check()
    press(page, "Apply")
    assert (site.call(run.result), site.calls) == ({"m": "message 1"}, ["hello"])
    page.get_by_role("link", name="revisions").click()
    expect(page.locator(".change .minus").filter(has_text='"then"')).to_be_visible()


def test_users_text_stays_text_in_every_view(site, page, tmp_path):
    markup = "<img src=x onerror=alert(1)><b id=made>\"'&amp;</b>/../?a=1&b#%41"
    text = f"{markup}\x1b[31m\u202e"
    spelled = f"{markup}\\u001b[31m\\u202e"
    run = interrupted_edit(
        site,
        tmp_path / "work",
        node("__proto__", value=text),
        node(f"{markup} fails", "fail", message=text),
        node("constructor", "ask", prompt=text, kind="str"),
        id=markup,
        edit=markup,
        text=text,
    )
    site.call(run.wait)

    def shows(selector, wanted):
        expect(page.locator(selector).filter(has_text=wanted).first).to_be_visible()
        expect(page.locator("#made, main img, dialog img")).to_have_count(0)

    page.visit()
    page.get_by_role("link", name=markup).click()
    shows("h1", markup)
    shows(".prompt", spelled)
    shows(".box", "fails")
    page.locator(".nodes a", has_text="fails").click()
    shows("pre.error", spelled)
    page.get_by_role("link", name="timeline").click()
    shows("a.line", markup)
    page.locator("a.line", has_text="__proto__").click()
    shows("aside pre", "<img src=x onerror=alert(1)>")
    press(page, "Roll back…")
    press(page, "Roll back")
    page.get_by_role("link", name="revisions").click()
    shows(".change pre", "<b id=made>")
    page.locator("#to-inbox").click()
    shows(".prompt", spelled)
    page.get_by_label("Answer").fill(markup)
    press(page, "Answer")
    site.until(run, "ended", "constructor")
    assert site.call(run.snapshot).nodes["constructor"].result == markup
    press(page, "Review and resolve…")
    shows("dialog .plus", spelled)
    refusal = page.evaluate(
        "() => { try { document.body.innerHTML = '<b>' } catch (error) { return error.name } }"
    )
    assert refusal == "TypeError"


def test_the_page_is_locked_without_its_token_and_keeps_it_out_of_the_address(site, page):
    site.settled("private", node("a"))
    page.goto(site.url)
    expect(page.get_by_text("This page needs its token")).to_be_visible()
    assert "private" not in page.content()
    page.get_by_label("Token").fill("wrong")
    press(page, "Open")
    expect(page.get_by_text("the token is missing or wrong")).to_be_visible()
    page.visit()
    expect(page.get_by_role("link", name="private")).to_be_visible()
    assert TOKEN not in page.url
    page.reload()
    expect(page.get_by_role("link", name="private")).to_be_visible()
    page.visit(run="gone")
    expect(page.get_by_text("No such run")).to_be_visible()


def test_a_page_of_another_origin_gets_nothing_even_with_the_token(site, browser):
    run = site.settled("r", node("q", "ask", prompt="?"))
    stranger = browser.new_page()
    stranger.goto(f"{site.origin.replace('127.0.0.1', 'localhost')}/elsewhere")
    outcomes = stranger.evaluate(
        """([url, token]) => Promise.allSettled([
            fetch(url + "api/runs", {headers: {"X-Perdure-Token": token}}),
            ...["cors", "no-cors"].map((mode) => fetch(url + "api/cancel",
                {method: "POST", mode, headers: {"X-Perdure-Token": token}, body: '{"run": "r"}'})),
        ]).then((all) => all.map((each) => each.status))""",
        [site.url, TOKEN],
    )
    stranger.close()
    assert outcomes == ["rejected"] * 3
    assert site.call(run.snapshot).state == "WAITING"


def test_the_list_is_paged_and_filtered(site, page):
    site.settled("broken", node("a", "fail", message="no"))
    for number in range(54):
        site.start(f"r{number}", node("a"))
    page.visit()
    expect(page.locator("tbody tr")).to_have_count(50)
    page.get_by_role("link", name="Older").click()
    expect(page.locator("tbody tr")).to_have_count(5)
    page.get_by_role("link", name="failed").click()
    expect(page.locator("tbody a")).to_have_text(["broken"])
    page.get_by_label("Run id").fill("r7")
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text("r7")


def test_the_montage_graph_is_folded_and_each_node_can_be_reached(site, page, workflow):
    tasks = workflow("montage")
    odd = [task for task in tasks if task["id"].startswith("mDiffFit")][700]
    nodes = [node(task["id"], after=task["parents"]) for task in tasks if task is not odd]
    broken = odd["id"]
    site.settled("montage", *nodes, node(broken, value={"node": odd["parents"][0], "path": "overlap"}))
    page.visit(run="montage")
    expect(page.locator(".box.FAILED")).to_contain_text("1,890 nodes")
    assert page.locator(".box").count() < 30
    page.locator(".box.FAILED").click()
    expect(page.locator("aside h3").first).to_have_text("In this fold (1,890)")
    page.locator(".nodes a").first.click()
    expect(page.locator("aside h2")).to_have_text(broken)
    expect(page.locator("aside pre.error").first).to_contain_text("overlap")
    page.get_by_role("link", name="timeline").click()
    expect(page.locator("a.line").first).to_be_visible()
    assert page.evaluate("document.querySelectorAll('*').length") < 2000


def test_a_long_chain_opens_at_its_start_and_follows_the_selection(site, page):
    site.settled("r", *(node(f"n{index}", after=[f"n{index - 1}"] if index else []) for index in range(40)))
    page.visit(run="r")
    expect(box(page, "n0")).to_be_in_viewport()
    expect(box(page, "n39")).not_to_be_in_viewport()
    page.get_by_label("Find a node").fill("39")
    page.locator(".nodes a").click()
    expect(box(page, "n39")).to_be_in_viewport()


def test_the_timeline_cuts_out_a_long_wait(site, page):
    site.settled("r", node("a"))
    day = 86_400
    marks = [["a", "RUNNING", 0, 1], ["a", "SUSPENDED", 1, 1]]
    marks += [["a", "RUNNING", 3 * day + 1, 1], ["a", "SUCCEEDED", 3 * day + 4, 1]]
    page.route("**/api/attempts*", lambda route: route.fulfill(json={"marks": marks, "seq": 999, "now": 0}))
    page.visit(run="r", tab="timeline")
    expect(page.locator(".timeline")).to_contain_text("3 d in which nothing ran")
    bars = page.locator("a.line i").evaluate_all("bars => bars.map(({style}) => [style.left, style.width])")
    assert bars == [["0%", "25%"], ["25%", "75%"]]


FOLDING = """async () => {
  const { fold } = await import("./fold.js");
  let seed = 1;
  const below = (limit) => (seed = (seed * 48271) % 2147483647) % limit;
  const faults = [];
  for (const size of [1, 5, 40, 300, 4000]) {
    for (const reach of [1, 3, 50, size]) {
      const nodes = [];
      for (let index = 0; index < size; index++) {
        const parent = () => nodes[index - 1 - below(Math.min(reach, index))];
        const parents = index ? Array.from({ length: reach > 1 ? below(4) : 1 }, parent) : [];
        const id = `${"abcdefghijklmn"[below(14)]}${index}`;
        nodes.push({ id, action: `${below(3)}`, parents: [...new Set(parents)] });
      }
      const { boxes, edges } = fold(nodes.toReversed());
      const home = new Map(boxes.flatMap((box) => box.members.map((node) => [node, box.index])));
      const wanted = new Set(nodes.flatMap((node) => node.parents
        .filter((parent) => home.get(parent) !== home.get(node))
        .map((parent) => `${home.get(parent)},${home.get(node)}`)));
      const checks = {
        "each node once": home.size === size && boxes.flatMap((box) => box.members).length === size,
        "few boxes": boxes.length <= 250 && (size > 5 || boxes.length === size),
        "the same edges": edges.length === wanted.size && edges.every((edge) => wanted.has(`${edge}`)),
        "no cycle": edges.every(([from, to]) => boxes[from].rank < boxes[to].rank),
      };
      for (const [name, holds] of Object.entries(checks)) if (!holds) faults.push([name, size, reach]);
    }
  }
  return faults;
}"""


def test_folding_keeps_every_node_and_edge_of_random_graphs_in_few_boxes(page):
    page.visit()
    assert page.evaluate(FOLDING) == []
