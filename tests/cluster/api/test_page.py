"""The page at `/` in Chromium, before real workers."""

import asyncio
import contextlib
import re
import shutil

import pytest
from http_ingress import ADMIN, KEY, serve
from playwright.async_api import async_playwright, expect
from tiny import prompt

from batonserve.errors import RequestError

pytestmark = pytest.mark.slow
ARGUMENTS = ["--disable-background-networking", "--disable-component-update", "--no-proxy-server"]
STALE = re.compile("stale")


@contextlib.asynccontextmanager
async def opened(http, key=KEY):
    """At the width of a small phone."""
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"), args=ARGUMENTS)
        page = await browser.new_page(viewport={"width": 360, "height": 700})
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        expect.set_options(timeout=60_000)
        await page.goto(str(http.base_url))
        await page.get_by_label("API key").fill(key)
        yield page
        assert not errors


async def polls(page, count):
    for _ in range(count):
        await page.wait_for_event("response", lambda response: response.url.endswith("/v1/cluster"))


def test_health_events_and_charts_follow_the_workers_and_the_server(run):
    async def scenario(cluster):
        source, first = [await cluster.start(role) for role in ("prefill", "decode")]
        controller, http = await serve(cluster)
        async with opened(http) as page:
            health, events = page.locator("#health"), page.locator("#events")
            await expect(health).to_have_text("Degraded: 2 of 3 workers ready, 1 starting")
            second = await cluster.start("decode")
            await expect(health).to_have_text("Healthy: 3 of 3 workers ready")

            await page.locator("#decode .name", has_text=first.id).select_text()
            for _ in range(2):
                await http.post("/v1/completions", json={"prompt": prompt(80), "max_tokens": 20, "ignore_eos": True})
            await expect(page.locator("#cache-now")).to_have_text(re.compile(r"cached [1-9]\d%"))
            for chart in ("first_token", "inter_token", "throughput", "queue"):
                await expect(page.locator(f"#{chart} path.first")).to_have_attribute("d", re.compile("M"))
            await polls(page, 2)
            assert await page.evaluate("getSelection().toString()") == first.id

            assert await page.evaluate("document.documentElement.scrollWidth") == 360
            boxes = "each => each.map(node => node.getBoundingClientRect().height)"
            assert min(await page.locator("svg text").evaluate_all(boxes)) >= 12
            assert max(await page.locator(".pool .name, .pool .work").evaluate_all(boxes)) < 24  # one line each

            await cluster.dispatcher.drain(first.id, True)
            await expect(page.locator("#decode-size")).to_have_text("1 ready of 2 wanted")
            await expect(health).to_have_text("Degraded: 2 of 3 workers ready, 1 drained")
            second.engine.step = None  # which fails its loop
            await cluster.worker_loops[second].ended()
            await expect(page.locator("#decode li", has_text=second.id).locator("b.bad")).to_have_text("dead")
            for event in (f"{second.id} has joined.", f"{first.id} is drained.", f"{second.id} has died."):
                await expect(events).to_contain_text(event)

            await page.route("**/v1/cluster", lambda route: None)
            await expect(health).to_have_text(re.compile(r"Unreachable since \d.* It does not answer"))
            await expect(page.locator("#decode").locator("..")).to_have_css("opacity", "0.4")
            line = page.locator("#queue path.first")
            pieces = (await line.get_attribute("d")).count("M")
            await page.unroute("**/v1/cluster")
            await expect(events).to_contain_text("The server answers again.")
            await expect(page.locator("body")).not_to_have_class(STALE)
            assert (await line.get_attribute("d")).count("M") > pieces and source.id in await page.content()
            await controller.stop_serving()
            await expect(health).to_contain_text("Unreachable since")

    run(scenario)


def test_keys_and_changes_say_what_became_of_them(run):
    async def scenario(cluster):
        await cluster.start("decode")
        controller, http = await serve(cluster)
        async with opened(http, key="") as page:
            health, result = page.locator("#health"), page.locator("#sizes-result")
            await expect(health).to_have_text("Locked: enter the API key or the admin key.")
            await page.get_by_label("API key").fill("wröng→")
            await expect(health).to_have_text("Locked: that key is wrong.")
            await page.get_by_label("Admin key").fill("a stale admin key")
            await page.get_by_label("API key").fill(KEY)
            await expect(page.locator("#api-key-state")).to_have_text("Accepted")
            await expect(page.locator("#admin-key-state")).to_have_text("This key is wrong")
            await expect(page.locator("#decode-mode")).to_have_text("is fixed at 2")

            apply = page.get_by_role("button", name="Apply")
            await page.get_by_label("Decode, at most").fill("1")
            await polls(page, 2)
            await apply.click()
            await expect(result).to_have_text("Nothing has changed: the admin key is wrong.")
            await page.get_by_label("Admin key").fill(ADMIN)
            await apply.click()
            await expect(result).to_contain_text("which is above decode.max_replicas, 1")
            await page.get_by_label("Decode, at most").fill("4")
            await apply.click()
            await expect(result).to_contain_text("Applied. Prefill is fixed at 1, decode autoscales from 2 to 4")
            await expect(page.locator("#events")).to_contain_text("An operator set decode to autoscale from 2 to 4.")
            assert controller.desired.scaling.decode.max_replicas == 4

    run(scenario)


def test_the_chat(run, checkpoints):
    async def scenario(cluster):
        await cluster.start("decode")
        _, http = await serve(cluster, max_model_len=700)
        generate, orders, records = cluster.dispatcher.generate, asyncio.Queue(), []

        async def paced(record, *more):
            """Each order is a number of tokens, or an error."""
            record.stop_tokens, left = (), 0
            records.append(record)
            async with contextlib.aclosing(generate(record, *more)) as batches:
                async for batch in batches:
                    for output in batch:
                        left = left or await orders.get()
                        if isinstance(left, Exception):
                            raise left
                        left -= 1
                        yield [output]

        cluster.dispatcher.generate = paced
        async with opened(http) as page:
            message, log = page.get_by_label("Message"), page.locator("#conversation")
            send, stop, clear = (page.get_by_role("button", name=name) for name in ("Send", "Stop", "New chat"))
            await message.fill(text := "<b>Hi</b>" + " long" * 60)
            orders.put_nowait(RequestError("No room.", status=503))
            await send.click()
            await expect(page.locator("#chat-error")).to_have_text("No room.")
            await expect(page.locator("#chat-error")).to_be_in_viewport()
            await expect(message).to_have_value(text)

            orders.put_nowait(100)
            await send.click()
            await expect(message).to_be_focused()
            await expect(log.locator(".user")).to_have_text(text)
            await expect(log.locator(".assistant")).not_to_be_empty()
            assert await log.evaluate("log => log.scrollTop") > 0
            await log.evaluate("log => log.scrollTop = 0")
            shown = await log.text_content()
            orders.put_nowait(100)
            await expect(log).not_to_have_text(shown)
            await stop.click()
            await expect(log).to_contain_text("Stopped.")
            assert await log.evaluate("log => log.scrollTop") == 0

            await clear.click()
            await expect(log).to_be_empty()
            while not orders.empty():
                orders.get_nowait()
            orders.put_nowait(10**6)
            await message.fill("Again")
            await message.press("Enter")
            await expect(log).to_contain_text("Cut here")
            assert records[-1].prompt_length < 50 and len(records[-1].tokens) == 700

    run(scenario, checkpoints.chatty())
