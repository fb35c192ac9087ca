"""The page in headless Chromium. Any script error, or request beyond the viewer, fails a test."""

import math
import re
import shutil
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from art_hipfire.runs.trajectories import StoredGroup, StoredTrajectory
from art_hipfire.server.listening import bind
from art_hipfire.viewer import search
from tests.support.tokenizer import make_tokenizer
from tests.viewer.support import (
    ERRAND,
    QUESTION,
    RUN,
    STORED,
    WEATHER,
    attempt,
    chromium,
    serving,
    store,
    turn,
    watched_page,
    write_courses,
    writer,
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("chromium"), reason="the page's tests need chromium on the PATH"),
]
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser(trained):  # trained first, since asyncio.run cannot run beside Playwright
    with chromium() as found:
        yield found


@pytest.fixture
def page(browser):
    with watched_page(browser) as page:
        yield page


@pytest.fixture
def show(page):
    with ExitStack() as stack:
        yield lambda root, address="": page.goto(f"{stack.enter_context(serving(root))}/#{address}")


def press(page, key, title=None):
    page.keyboard.press(key)
    if title:
        expect(page.locator("h1")).to_have_text(title)


def chart(page, key):
    return page.locator(f'.chart[data-metric="{key}"]')


def test_from_a_curve_to_a_hidden_call(page, show, trained):
    show(trained)
    expect(page.locator(".chart:has(path.line) h3")).to_have_text(
        ["Reward", "Validation", "Failure rate", "Loss", "Throughput", "Logprob gap", "Cache reuse"]
    )
    chart(page, "train/reward").locator("svg").click()
    expect(page.locator("tbody .badges")).to_have_text(
        ["", "2 rebuilt2 hidden calls", "", "not trained1 failed"]
    )
    page.get_by_role("link", name="Group 1").click()
    expect(page.locator(".panels")).to_contain_text(QUESTION)
    expect(page.locator(".rollout header b")).to_have_text(["1", "+1", "0", "-1"])
    best, worst = (card.bounding_box() for card in page.locator(".rollout").all())
    assert best["y"] == worst["y"] and best["x"] + best["width"] < worst["x"]

    page.locator(".rollout").first.click()
    expect(page.locator("h1")).to_have_text("Rollout 1")
    expect(page.locator(".reasoning").first).to_contain_text("I will call a tool.")
    expect(page.locator(".call").first).to_have_text('get_weather{"city": "Paris"}')
    expect(page.locator(".message.tool .body").first).to_have_text("sunny")

    page.get_by_role("link", name="Tokens").click()
    expect(page.locator(".turn").first).to_contain_text(
        "certificate: reasoning only (serial_tool_projection)"
    )
    page.reload()  # the address alone leads here
    expect(page.locator(".turn").nth(1).locator(".notice")).to_contain_text("only its first call")
    hidden = "".join(page.locator(".tokens .hidden-call").all_text_contents())
    assert "Oslo" in hidden and "Paris" not in hidden
    page.go_back()
    expect(page.locator(".whole")).to_be_visible()


def test_by_keyboard_alone(page, show, trained):
    show(trained)
    expect(page.locator("h1")).to_have_text("weather")
    for keys, title in (("j", "Step 1"), ("jjk", "Group 0"), ("j", "Rollout 1")):
        page.keyboard.type(keys)
        press(page, "Enter", title)
    for key, title in (("]", "Rollout 0"), ("u", "Group 0"), ("]", "Group 1"), ("]", "Group 2")):
        press(page, key, title)
    press(page, "j")
    press(page, "Enter", "Rollout 1")
    press(page, "t")
    expect(page.locator(".tokens .forced").first).to_be_visible()
    press(page, "j")
    press(page, "ArrowRight")
    expect(page.locator("#tip")).to_contain_text(re.compile(r'"I"trainedlogprob.*position\d+'))
    press(page, "?")
    expect(page.get_by_role("dialog")).to_be_visible()


def test_the_stored_run_shows_ids_coloured_by_kind_and_logprob(page, show):
    show(STORED, f"run={ERRAND}&step=2&split=train&group=0&rollout=1&tab=tokens")
    expect(page.locator(".notice").first).to_contain_text("example/tiny is not on this machine")
    tokens = page.locator(".tokens .token")
    page.get_by_role("button", name=re.compile("more tokens")).click()
    expect(tokens).to_have_count(329)
    colour = "node => getComputedStyle(node).backgroundColor"
    picks = [page.locator(f".tokens .{kind}").first for kind in ("context", "forced", "trained")]
    assert len({pick.evaluate(colour) for pick in (*picks, tokens.last)}) == 4


def test_it_follows_a_run_from_before_its_start_and_through_a_restart(page, tmp_path):
    root = tmp_path / "not yet"
    with serving(root) as url:
        page.goto(url)
        expect(page.locator(".empty h2")).to_have_text("No runs here yet")
        with writer(root) as run:
            expect(page.locator(".empty h2")).to_have_text("Nothing is logged yet")
            run.log(1, {"train/reward": 0.25})
        page.locator("#step-1").focus()
    expect(page.get_by_role("status")).to_contain_text("Not connected")
    with writer(root) as run:
        run.log(2, {"train/reward": 0.75, "loss/train": math.nan})
    with serving(root, bind("127.0.0.1", urlsplit(url).port)):
        expect(chart(page, "train/reward").locator("header b")).to_have_text("0.75")
        expect(chart(page, "loss/train").locator(".lost")).to_have_count(1)
        expect(page.get_by_role("status")).to_have_text("Live")
        expect(page.locator("#step-1")).to_be_focused()


def test_comparing_zooming_and_filtering(page, show, tmp_path):
    for name, rate in (("run", 1), ("fast", 2)):
        with writer(tmp_path, name, config={"rate": rate}, seed=0) as run:
            for step in range(31):
                run.log(step, {"train/reward": rate * step, "train/length": 3, "skipped/all": 0})
    show(tmp_path, f"run={RUN}")
    page.get_by_label("Compare fast").click()
    reward = chart(page, "train/reward")
    expect(reward.locator("path.line")).to_have_count(2)
    reward.locator(".plot").focus()
    press(page, "End")
    expect(page.locator("#tip")).to_have_text("Step 30run30fast60")

    dots = reward.locator("svg > g:has(path)").first.locator("circle")
    dots.nth(10).drag_to(dots.nth(20), force=True)
    expect(page.locator("#unzoom")).to_contain_text("Steps 10–20")
    expect(page.locator("[data-item]")).to_have_count(11)
    expect(page.locator("tbody").first.locator("td:nth-child(3)")).to_have_text(["20", "40"])
    page.get_by_role("link", name="Heavy").click()
    expect(reward.locator("path.raw")).to_have_count(2)

    page.get_by_role("link", name="All metrics").click()
    expect(page.locator(".zeros code")).to_have_text("skipped/all")
    press(page, "/")
    page.keyboard.type("length")
    page.locator("#unzoom").click()
    expect(page.locator("#unzoom")).to_have_count(0)
    page.get_by_role("link", name="Light").click()
    page.reload()
    expect(page.locator(".chart:visible h3")).to_have_text(["train/length"])
    page.get_by_role("link", name="Settings").click()
    expect(page.locator("tr:has(mark) td:first-child")).to_have_text(
        ["name", "run_name", "config.rate", "created_at"]
    )


def test_the_theme_follows_the_system_until_one_is_chosen(page, show):
    body, light, dark = page.locator("body"), "rgb(245, 246, 248)", "rgb(16, 18, 22)"
    page.emulate_media(color_scheme="dark")
    show(STORED)
    expect(body).to_have_css("background-color", dark)
    press(page, "d")
    page.reload()
    expect(body).to_have_css("background-color", light)


def test_a_dead_link_says_why_and_leads_back(page, show):
    show(STORED, f"run={ERRAND}&step=2&split=train&group=7&vs=gone")
    expect(page.get_by_role("alert")).to_contain_text("Step 2 has no group 7")
    page.get_by_role("link", name="Back to the run").click()
    expect(page.locator(".notice")).to_contain_text("There is no run 'gone'")
    page.get_by_role("link", name="Step 1").click()
    expect(page.locator(".empty h2")).to_have_text("No rollouts are stored for this step")


def test_text_stays_text_on_every_page(page, show, tmp_path):
    name = '<img src=x onerror="document.title=1"> &amp; #a=%2F'
    text = f"{name}</div><script>document.title=1</script>\x1b[2J\u202e"
    spelled = text.replace("\x1b", r"\u001b").replace("\u202e", r"\u202e")
    tokenizer = make_tokenizer()
    tokenizer.save_pretrained(tmp_path / "model")
    call = {"id": text, "function": {"name": text, "arguments": text}}
    said = {"role": "assistant", "content": text, "reasoning_content": text, "tool_calls": [call]}
    member = StoredTrajectory(
        messages=[{"role": "user", "content": text}, said, {"role": text, "content": text + "\ud800"}],
        tools=[call],
        metrics={text: 1},
        metadata={text: text, "style": {"onclick": text}},
        logs=[text],
        observations=(turn(tokenizer.encode(text), history="rebuilt", history_reason=text, flags=(text,)),),
    )
    failed = StoredTrajectory(exception=dict.fromkeys(("type", "message", "traceback"), text))
    with writer(tmp_path, name, name, base_model=str(tmp_path / "model"), config={text: text}) as run:
        run.log(1, {text: 1, "train/reward": 1, "__proto__": 2})
        run.log_trajectories(name, 1, [StoredGroup([member, failed], {"logs": [text]})])
    show(tmp_path)
    links = (
        "All metrics",
        "Settings",
        "Tasks",
        "Search",
        "Curves",
        "Step 1",
        "Group 0",
        "Rollout 0",
        "Tokens",
    )
    links += ("Next ›", "This task over time")
    for link in links:
        before = page.locator("h1").element_handle()
        page.locator("#page").get_by_role("link", name=link).click()
        before.wait_for_element_state("hidden")
        expect(page.locator("#page")).to_contain_text(name if link == "Curves" else spelled)
        assert page.locator("body img, body script").count() == 1 and name in page.title()  # the logo
        tips = page.locator("[title]").evaluate_all("nodes => nodes.map(node => node.title).join()")
        assert not re.search("[\x1b\u202e]", page.locator("body").text_content() + tips)


def test_a_search_fills_in_by_slices_and_leads_to_the_marked_text(page, show, tmp_path, monkeypatch):
    monkeypatch.setattr(search, "_SLICE_SECONDS", 0)
    monkeypatch.setattr(search, "_FILES_PER_THREAD", 1)
    text = '<b>"a.*\\ é'
    with writer(tmp_path) as run:
        for step in range(10):
            members = [attempt("a", at, logs=["x" * 5000 + text * (at < step)]) for at in range(10)]
            run.log_trajectories("train", step, [StoredGroup(members)])
    show(tmp_path)
    expect(page.locator("h1")).to_have_text("run")
    press(page, "/")
    expect(page.get_by_label("Text")).to_be_focused()
    page.keyboard.type(text.upper() + "\n")
    expect(page.locator("#results h3")).to_have_text("45 of 100 rollouts match")
    expect(page.locator(".matches mark")).to_have_text([text] * 25)
    page.locator("#plot-matches").focus()
    press(page, "End")
    expect(page.locator("#tip")).to_have_text("Step 9train90%9 of 10 rollouts")

    page.get_by_role("link", name="Earlier ›").click()
    expect(page.locator(".matches mark")).to_have_count(20)
    page.locator("[data-item]").first.click()
    expect(page.locator("#trail")).to_have_text("runStep 6train group 0Rollout 1")
    expect(page.locator("mark")).to_be_in_viewport()
    page.locator("#trail a").first.click()
    expect(page.locator(".paging")).to_contain_text("26–45 of 45")

    page.get_by_label("Reward from").fill("2")
    press(page, "Enter")
    expect(page.locator("#results h3")).to_have_text("28 of 100 rollouts match")
    page.locator("#plot-matches circle").nth(4).click(force=True)
    expect(page.locator("[data-item]")).to_have_text(["Step 4"] * 2)


def test_from_the_table_of_tasks_to_two_steps_side_by_side(page, show, tmp_path):
    write_courses(tmp_path)
    show(tmp_path)
    expect(page.locator("th")).to_contain_text(["Reward", "Failure rate", "missed"])
    expect(chart(page, "train/missed").locator("path.line")).to_have_count(1)
    page.get_by_role("link", name="Tasks").click()
    expect(page.locator("tbody .badge")).to_have_text(
        ["Lost", "Learned", "Never solved", "Mixed", "Always solved"]
    )
    page.locator("#kind-lost").click()
    expect(page.locator("[data-item]")).to_have_text(["Do lost."])
    page.get_by_role("link", name="Do lost.").click()
    expect(page.locator("td:nth-child(2)")).to_have_text(["4", "3.996"])
    expect(page.locator("td:nth-child(3)")).to_have_text(["1", "0"])
    page.get_by_label("Right").select_option("2:train")
    expect(page.locator("td:nth-child(3)")).to_have_text(["4", "0"])
    page.get_by_role("link", name="Pair 1").click()
    expect(page.locator(".pair h2")).to_contain_text(["reward 3.996", "reward 0"])
    press(page, "u")
    expect(page.locator("[data-item]")).to_have_text(["Do lost."])


def test_a_failed_rollout_shows_its_turns_and_then_its_exception(page, show, trained):
    show(trained, f"run={WEATHER}&step=1&split=train&group=3&rollout=2")
    expect(page.locator(".heading")).to_contain_text("2 turns")
    expect(page.locator(".split > .stack > .card").first).to_contain_text("foggy")
    expect(page.locator(".split > div > .card").last).to_contain_text("The rollout raised ValueError")


def test_next_and_up_keep_the_order_and_page_that_were_on_screen(page, show, tmp_path):
    store(tmp_path, *(attempt("a", reward) for reward in (3.996, 0, 4, 2)))
    with writer(tmp_path) as run:
        for step in range(2, 46):
            run.log(step, {"train/reward": 0})
    show(tmp_path, f"run={RUN}&step=1&split=train&group=0")
    expect(page.locator(".reward")).to_have_text(["4", "3.996", "2", "0"])
    page.get_by_role("link", name="Rollout 0").click()
    expect(page.locator(".stats b").first).to_have_text("3.996")
    for key, title in (
        ("]", "Rollout 3"),
        ("]", "Rollout 1"),
        ("u", "Group 0"),
        ("u", "Step 1"),
        ("u", "run"),
    ):
        press(page, key, title)
    expect(page.locator(".paging")).to_contain_text("41–45 of 45")
    page.get_by_role("link", name="‹ Later").click()
    page.get_by_role("link", name="Step 25").click()
    expect(page.locator("h1")).to_have_text("Step 25")
    press(page, "u", "run")
    expect(page.locator(".paging")).to_contain_text("21–40 of 45")


def test_many_runs_with_long_names_are_told_apart_on_a_phone_too(page, show, tmp_path):
    names = [f"{'a-very-long-experiment-name-' * 3}seed-{index}" for index in range(8)]
    for index, name in enumerate(names):
        with writer(tmp_path, name) as run:
            for step in (1, 2, 3):
                run.log(step, {"train/reward": index})
    show(tmp_path, "run=" + "&vs=".join(f"tests/models/{name}" for name in names))
    lines = chart(page, "train/reward").locator("path.line")
    expect(lines).to_have_count(8)
    assert len(set(lines.evaluate_all("nodes => nodes.map(node => getComputedStyle(node).stroke)"))) == 8
    assert page.locator("#runs b").evaluate_all("nodes => nodes.every(b => b.scrollWidth <= b.clientWidth)")
    # The lines are drawn from the last run to the first.
    chart(page, "train/reward").locator("g:has(> path.line)").nth(6).locator("circle").nth(1).click(
        force=True
    )
    expect(page.locator("#trail")).to_have_text(f"{names[1]}Step 2")
    page.set_viewport_size({"width": 360, "height": 700})
    for ending in page.locator("#trail .long-name > :last-child").all():
        expect(ending).to_be_in_viewport(ratio=1)


def test_damage_and_a_rewind_show_on_the_runs_page(page, show, tmp_path):
    write_courses(tmp_path)
    with writer(tmp_path) as run:
        run.log(3, {"trained/updates": 1})
    run.run.checkpoint_folder(2).mkdir(parents=True)
    run.run.description_file.write_bytes(b"\0")
    run.run.trajectories_file("train", 1).write_bytes(b"")
    show(tmp_path)
    expect(page.locator(".damage")).to_contain_text(["model.json", "0001.parquet"])
    expect(page.locator(".heading p")).to_contain_text("step 2 ·")
    expect(page.locator("tbody td:first-child")).to_have_text(["Step 3discarded", "Step 2", "Step 1"])
    expect(chart(page, "train/reward").locator("header b")).to_have_text("1")


def test_the_browser_would_refuse_markup_too(browser):
    with serving(STORED) as url, browser.new_page() as page:
        page.goto(url)
        refusal = page.evaluate(
            "try { document.body.innerHTML = '<b>x</b>' } catch (error) { error.message }"
        )
    assert "TrustedHTML" in refusal
