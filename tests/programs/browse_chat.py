"""Two customers use examples/chat at once. The test kills a worker when both are in mid-reply."""

import json
import socket
from pathlib import Path
from urllib.parse import urlsplit

from browsing import FACTS, chromium, window
from playwright.sync_api import expect

STORY, POEM, MARKUP, PICTURES = FACTS["story"], FACTS["poem"], FACTS["markup"], Path(FACTS["folder"])
# Notes the page's text after every change, so that nothing can have flashed by.
RECORD = """window.seen = [];
new MutationObserver(() => seen.push(document.querySelector("main")?.textContent ?? ""))
  .observe(document, {subtree: true, childList: true, characterData: true});"""
faults = []


def open_page(browser, **options):
    context = window(browser, **options)
    context.add_init_script(RECORD)
    context.on("console", lambda message: message.type == "error" and faults.append(message.text))
    context.on("weberror", lambda fault: faults.append(str(fault.error)))
    page = context.new_page()
    page.goto("/")
    expect(page.get_by_text("What are you in the mood")).to_be_visible()
    return page


def say(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def replies(page):
    return page.locator("#lines .assistant.message .text")


def expect_reply(page, text):
    expect(replies(page).last).to_have_text(text)
    expect(page.locator("#draft")).to_be_hidden()


def picture(page, name):
    page.screenshot(path=PICTURES / f"{name}.png", animations="disabled")


def outlive_a_worker(ann, ben):
    say(ann, "Recommend a short novel")
    expect(ann.locator("#draft")).to_contain_text(STORY[:5])
    print("the first is in mid-reply", flush=True)
    say(ben, "Write me a poem")
    expect(ben.locator("#draft")).to_contain_text(POEM[:5])
    late = ann.context.new_page()
    late.goto("/")
    expect(late.locator("#draft")).to_contain_text(STORY[:5])
    late.close()
    print("both are in mid-reply", flush=True)

    for page, own, others in [(ann, STORY, POEM), (ben, POEM, STORY)]:
        expect_reply(page, own)
        expect(replies(page)).to_have_count(1)
        seen = page.evaluate("seen")
        assert max(text.count(own[:5]) for text in seen) == 1, seen
        assert not any(others[:5] in text for text in seen), seen


def stop_edit_and_attach(page):
    say(page, "Tell me everything")
    expect(page.locator("#draft")).to_contain_text("Well")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#lines .line").last).to_contain_text("Stopped")
    expect(replies(page).last).to_contain_text("Well")

    page.get_by_role("button", name="Edit").last.click()
    page.get_by_label("Edited message").fill("Echo " + MARKUP)
    picture(page, "editing")
    page.keyboard.press("Enter")
    expect(replies(page)).to_have_text([POEM, MARKUP])
    assert page.locator("main script, main img").count() == 0 and page.evaluate("window.ran") is None

    cover = {"name": "cover.png", "mimeType": "image/png", "buffer": (PICTURES / "welcome.png").read_bytes()}
    page.locator("#picker").set_input_files(cover)
    expect(page.locator("#files")).to_contain_text("cover.png")
    say(page, "Do you have this one?")
    expect_reply(page, "I see the cover. Look 1.")
    page.get_by_role("button", name="Try again").click()
    expect(replies(page)).to_have_text([POEM, MARKUP, "I see the cover. Look 2."])
    expect(page.get_by_alt_text("cover.png")).to_have_js_property("naturalWidth", 820)
    picture(page, "phone")
    return page.get_by_alt_text("cover.png").get_attribute("src")


def answer_and_approve(page, stranger):
    say(page, "Please order it")
    page.get_by_label("Your answer").fill("Paperback")
    page.keyboard.press("Enter")
    expect(page.locator(".approval")).to_contain_text("Order Ethan Frome (Paperback)?")
    expect(page.locator("#draft")).to_be_hidden()
    say(page, "Do you ship to France?")
    expect_reply(page, "We do, in about three days.")
    say(page, "Tell me everything")
    expect(page.locator("#draft")).to_contain_text("Well")
    picture(page, "chat")
    print("a reply is half written", flush=True)
    expect(replies(page).last).to_contain_text("Well")

    with page.expect_request("**/actions/decide") as decision:
        page.get_by_role("button", name="Approve").click()
    expect_reply(page, "It is on its way.")
    assert stranger.request.post("/actions/decide", data=decision.value.post_data).status == 404
    assert page.request.post("/actions/decide", data=decision.value.post_data).status == 400


def stop_reading(context):
    """Opens more streams than the pool has connections, reads none, and gives them much to read."""
    url = urlsplit(FACTS["url"])
    context.request.get("/")
    request = (
        f"GET /events HTTP/1.1\r\nHost: {url.netloc}\r\nCookie: guest={context.cookies()[0]['value']}\r\n\r\n"
    )
    readers = [socket.socket() for _ in range(5)]
    for reader in readers:
        reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        reader.connect((url.hostname, url.port))
        reader.sendall(request.encode())
    for _ in range(12):
        # Each of these characters is six bytes in an event.
        text = json.dumps({"text": "Hang " + "é" * 15_000}, ensure_ascii=False)
        assert context.request.post("/actions/say", data=text.encode()).ok
    assert context.request.post("/actions/stop", data="{}").ok
    return readers


def refuse_bad_requests(page, others_file):
    post = page.request.post
    assert page.request.get(others_file).status == 404
    assert post("/actions/say", data={"text": "Mine", "files": [others_file.split("/")[-1]]}).status == 404
    assert post("/actions/say", data="{}", headers={"Origin": "http://example.com"}).status == 403
    for body in [
        b"[",
        b"[]",
        b"{}",
        b'{"text": "\\u0000"}',
        b'{"text": "\\ud800"}',
        b'{"text": {}}',
        b" " * 40_000,
    ]:
        assert post("/actions/say", data=body).status == 400, body[:20]
    assert "not a PNG" in post("/files", data=b"plain text").text()


PICTURES.mkdir(exist_ok=True)
with chromium() as browser:
    ann = open_page(browser, viewport={"width": 820, "height": 940})
    ben = open_page(browser, viewport={"width": 390, "height": 760}, color_scheme="dark")
    picture(ann, "welcome")
    outlive_a_worker(ann, ben)
    stalled = stop_reading(window(browser))
    cover = stop_edit_and_attach(ben)
    answer_and_approve(ann, ben)
    refuse_bad_requests(ann, cover)
    ann.get_by_role("button", name="New chat").click()
    expect(ann.get_by_text("What are you in the mood")).to_be_visible()
    assert not faults, faults
