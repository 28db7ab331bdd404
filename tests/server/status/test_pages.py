"""The pages in a real browser."""

import contextlib
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from kvconductor.demo.model import write_model
from tests.gateway.harness import Lab, chat, topic
from tests.support import A

CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium: apt-get install chromium")
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@contextlib.contextmanager
def opened(browser, url):
    """The page must raise no error, and must ask no other server for anything."""
    with browser.new_context() as context:
        page, problems = context.new_page(), []
        page.on("pageerror", problems.append)
        page.on("dialog", problems.append)
        page.on("console", lambda line: "Failed to load resource" in line.text or problems.append(line.text))
        page.on("request", lambda each: each.url.startswith(url) or problems.append(each.url))
        page.goto(url)
        yield page
    assert problems == []


@pytest.fixture
def page(browser, fleet):
    """The status page, before the token is given."""
    with opened(browser, fleet.server.url) as page:
        yield page


def log_in(page, token):
    page.get_by_label("asks for its token").fill(token)
    page.get_by_role("button", name="Open").click()


def test_nothing_shows_without_the_token_and_names_stay_text(page, fleet):
    log_in(page, "wrong ü")
    expect(page.get_by_text("That is not the token.")).to_be_visible()
    expect(page.locator("main")).to_be_empty()
    log_in(page, fleet.token)
    expect(page.get_by_role("status")).to_have_text("All is well")
    cells = page.locator("#workers tbody td").all_text_contents()
    assert cells[:7] == [fleet.name, "m", "", "2", "0", "0", "fed over HTTP"]
    assert page.locator("img").count() == 0
    assert fleet.token not in page.url + page.content()


def test_the_page_follows_the_conductor(page, fleet, tmp_path):
    log_in(page, fleet.token)
    fleet.client.query("m", A)
    expect(page.locator(".tiles .card", has_text="Hit rate")).to_contain_text("100%")
    for title in ("Hit rate", "Query latency"):
        page.wait_for_selector(f"svg[aria-label='{title}'] path[d^='M']", state="attached")

    fleet.client.register("late", model="m", block_size=4, endpoints={"npu": f"ipc://{tmp_path}/absent"})
    expect(page.get_by_role("status")).to_have_text("1 problem")
    expect(page.locator("#findings")).to_contain_text(fleet.client.status()["findings"][0]["remedy"])

    fleet.server.stop()
    expect(page.get_by_role("status")).to_contain_text("No answer")


def test_a_large_fleet_is_cut_short_and_can_be_searched(page, fleet):
    for number in range(499):
        fleet.client.register(f"w{number}", model="m", block_size=4)
    log_in(page, fleet.token)
    rows = page.locator("#workers tbody tr")
    expect(rows).to_have_count(20)
    expect(page.locator(".fleet g")).to_have_count(500)
    page.get_by_role("button", name="Show all 500").click()
    expect(rows).to_have_count(500)
    page.get_by_label("Filter workers").fill("w49")
    expect(rows).to_have_count(10)


def test_a_gateways_page_shows_each_workers_requests_and_hits(browser, tmp_path):
    write_model(tmp_path)
    name = "<img src=x onerror=alert(1)>"
    with Lab(tmp_path) as lab:
        engine = lab.engine(model=name, cache_blocks=100)
        gateway = lab.gateway(engine)
        body = chat(topic(), model=name, stream=True, stream_options={"include_usage": True})
        for _ in range(2):
            gateway.post(body)
        with opened(browser, gateway.status_url) as page:
            cells = page.locator("#relayed tbody td")
            expect(cells).to_contain_text(
                [engine.name, name, "up", "followed", "0", "2", "0", "50%", "50%", "26%"]
            )
            expect(page.locator(".tiles .card", has_text="Engines up")).to_contain_text("1of 1")
            for title in ("Cached tokens", "Time to first token"):
                page.wait_for_selector(f"svg[aria-label='{title}'] path[d^='M']", state="attached")
            assert page.locator("img").count() == 0

            engine.kill()
            expect(page.locator("#findings")).to_contain_text("An engine does not answer")
            expect(cells.nth(2)).to_have_text("down")


def test_the_api_page_keeps_the_token_and_shows_routes_and_fields(page, fleet):
    log_in(page, fleet.token)
    page.get_by_role("link", name="API", exact=True).click()
    expect(page.locator("summary", has_text="POST /query_by_hash")).to_be_visible()
    expect(page.locator("#Registration")).to_contain_text("medium_endpoints")
    assert "undefined" not in page.locator("main").text_content()
