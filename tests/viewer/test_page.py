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
from tests.support.tokenizer import make_tokenizer
from tests.viewer.support import ERRAND, QUESTION, RUN, STORED, chromium, serving, turn, writer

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
    page, faults = browser.new_page(viewport={"width": 1280, "height": 800}), []
    page.on("pageerror", faults.append)
    page.on("console", lambda line: "Failed to load resource" in line.text or faults.append(line.text))
    page.on("request", lambda sent: urlsplit(sent.url).hostname == "127.0.0.1" or faults.append(sent.url))
    yield page
    page.close()
    assert faults == []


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
        ["Reward", "Validation", "Loss", "Throughput", "Logprob gap", "Cache reuse"]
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
    for key, title in (("[", "Rollout 0"), ("u", "Group 0"), ("]", "Group 1"), ("]", "Group 2")):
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
    page.get_by_role("link", name="Heavy").click()
    expect(reward.locator("path.raw")).to_have_count(2)

    page.get_by_role("link", name="All metrics").click()
    expect(page.locator(".zeros code")).to_have_text("skipped/all")
    press(page, "/")
    page.keyboard.type("length")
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
    links = ("All metrics", "Settings", "Curves", "Step 1", "Group 0", "Rollout 0", "Tokens", "Next ›")
    for link in links:
        before = page.locator("h1").element_handle()
        page.locator("#page").get_by_role("link", name=link).click()
        before.wait_for_element_state("hidden")
        expect(page.locator("#page")).to_contain_text(name if link == "Curves" else spelled)
        assert page.locator("body img, body script").count() == 1 and name in page.title()  # the logo
        tips = page.locator("[title]").evaluate_all("nodes => nodes.map(node => node.title).join()")
        assert not re.search("[\x1b\u202e]", page.locator("body").text_content() + tips)


def test_the_browser_would_refuse_markup_too(browser):
    with serving(STORED) as url, browser.new_page() as page:
        page.goto(url)
        refusal = page.evaluate(
            "try { document.body.innerHTML = '<b>x</b>' } catch (error) { error.message }"
        )
    assert "TrustedHTML" in refusal
