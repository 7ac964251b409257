"""The page in real Chromium."""

import asyncio
import shutil
from contextlib import asynccontextmanager

import aiohttp
import pytest
from playwright.async_api import async_playwright, expect

from gpudeck.web.state import ROWS_ON_A_PAGE as NODES_ON_A_PAGE
from tests.builders import cards, node, pod
from tests.lab import BIN, Lab
from tests.requirements import require
from tests.waiting import PATIENCE_SECONDS

MARKUP = '<img src=x onerror="document.title=1"><b>T4</b>'
expect.set_options(timeout=PATIENCE_SECONDS * 1000)


@asynccontextmanager
async def dashboard(kubeconfig):
    process = await asyncio.create_subprocess_exec(
        *(BIN / "gpudeck", "dashboard", "--port=0", f"--kubeconfig={kubeconfig}"),
        stdout=asyncio.subprocess.PIPE,
    )
    try:
        yield (await process.stdout.readline()).decode().split()[1]
    finally:
        process.terminate()
        assert await process.wait() == 0


@asynccontextmanager
async def browser_page(**options):
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    require(program, "it needs Chromium")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program)
        yield await browser.new_page(**options)
        await browser.close()


@pytest.fixture
async def page():
    async with browser_page() as page:
        yield page


async def test_it_shows_the_cluster_live_and_keeps_text_as_text(lab, page):
    await lab.add_nodes(
        node("alpha", cards(count=2, model=MARKUP)), node("beta", cards("24Gi", model="A10"))
    )
    other = Lab(lab.plane, lab.client, f"{lab.namespace}-other")
    await other.open()
    await lab.place(pod("quarter", "4Gi", nodeName="alpha"))
    await other.place(pod("theirs", 1, nodeName="beta"))
    fetched, complaints = [], []
    page.on("request", lambda request: fetched.append((request.method, request.url)))
    page.on("pageerror", lambda error: complaints.append(error))
    page.on("console", lambda message: complaints.append(message.text))
    async with dashboard(lab.plane.kubeconfig) as url:
        await page.goto(url)
        nodes = page.locator(".node h2")
        await expect(nodes).to_have_text(["alpha", "beta"])
        await expect(page.locator(".model").first).to_have_text(f"{MARKUP} · 16 GiB")
        parts = "pods => pods.map(each => each.offsetWidth / each.parentNode.offsetWidth)"
        assert await page.locator(".pod").evaluate_all(parts) == pytest.approx([0.25, 1], abs=0.01)

        await lab.create(pod("waiter", "1Gi", options={"models": "H100"}))
        await lab.gpudeck("cordon", "alpha", "1")
        await expect(page.locator("#waiting li")).to_contain_text(MARKUP)
        await expect(page.locator(".sick .fault")).to_have_text("Out of service: cordoned")
        assert (await page.locator("img, b").count(), await page.title()) == (0, "gpudeck")

        await page.get_by_label("Model").select_option(MARKUP)
        await expect(nodes).to_have_text(["alpha"])
        await page.get_by_label("Model").select_option("")
        await page.get_by_label("Namespace").select_option(other.namespace)
        await expect(nodes).to_have_text(["beta"])
        await expect(page.locator("#waiting")).to_be_hidden()
        await page.get_by_label("Node", exact=True).fill("ALP")
        await expect(page.locator("#nodes")).to_have_text("No card matches.")

        for scheme, colour in (("dark", "rgb(18, 21, 26)"), ("light", "rgb(245, 246, 248)")):
            await page.emulate_media(color_scheme=scheme)
            await expect(page.locator("body")).to_have_css("background-color", colour)
        assert complaints == []
        assert all(method == "GET" and each.startswith(url) for method, each in fetched)
        for method, headers, status in (("POST", {}, 405), ("GET", {"Host": "a.example"}, 403)):
            async with aiohttp.request(method, f"{url}state", headers=headers) as answer:
                assert answer.status == status
    await expect(page.get_by_role("alert")).to_contain_text("may be out of date")
    await other.close(gracePeriodSeconds=0)


async def test_a_large_cluster_comes_in_pages(lab, page):
    await lab.add_nodes(node("gpu", cards(count=8), count=NODES_ON_A_PAGE + 2))
    async with dashboard(lab.plane.kubeconfig) as url:
        await page.goto(url)
        await expect(page.locator(".node")).to_have_count(NODES_ON_A_PAGE)
        await page.get_by_role("button", name="Next").click()
        await expect(page.locator(".node")).to_have_count(2)
        await expect(page.locator("dd").nth(1)).to_have_text(str(8 * (NODES_ON_A_PAGE + 2)))
