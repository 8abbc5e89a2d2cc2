"""An owner watches a tree, and answers its question in another tab. A second owner sees none of it."""

import re

from browsing import FACTS, chromium, log_in, window
from playwright.sync_api import expect

LEAD, ECHO, MARKUP = f"/agents/{FACTS['lead']}", f"/agents/{FACTS['echo']}", FACTS["markup"]


def answer_and_watch(context):
    tree = context.new_page()
    tree.goto(LEAD)
    log_in(tree, "alice")
    expect(tree.get_by_role("heading", level=1)).to_have_text("late-orders")
    clerk, rows = tree.locator(f"#agent-{FACTS['clerk']}"), tree.locator("#tree tbody tr")
    expect(clerk).to_contain_text("waiting for user")
    expect(rows).to_have_count(7)
    cost = rows.first.locator(".number").inner_text()
    tree.evaluate("window.wasNotReloaded = true")
    tree.get_by_label("Message").fill("Half a thought")

    inbox = context.new_page()
    inbox.goto("/")
    with inbox.expect_navigation():
        inbox.keyboard.type("gi")
    inbox.locator("section", has_text="How large a discount").get_by_label("Answer").fill("Ten percent")
    inbox.keyboard.press("Control+Enter")
    expect(inbox.get_by_text("Your answer was sent.")).to_be_visible()
    expect(inbox.get_by_text("How large a discount")).to_have_count(0)
    inbox.close()

    expect(clerk).to_contain_text("completed")
    expect(rows.last).to_contain_text("Summarize the findings")
    expect(rows.first).to_contain_text("completed")
    expect(tree.locator("#result")).to_contain_text("Offer those customers 10%")
    expect(tree.locator("#needs-you")).to_have_count(0)
    expect(tree.locator("header .count")).to_have_text("2")
    assert rows.first.locator(".number").inner_text() != cost
    assert tree.evaluate("window.wasNotReloaded")
    expect(tree.get_by_label("Message")).to_have_value("Half a thought")
    expect(tree.get_by_label("Message")).to_be_focused()
    return tree


def search_by_keyboard(page):
    page.keyboard.press("Escape")
    with page.expect_navigation():
        page.keyboard.press("/")
    expect(page.get_by_role("searchbox")).to_be_focused()
    with page.expect_navigation():
        page.keyboard.type("read th\n")
    expect(page.locator("tbody tr")).to_have_count(2)
    with page.expect_navigation():
        page.keyboard.type("jj\n")
    expect(page.locator("#task")).to_contain_text("Read the complaints about north")


def read_markup_as_text(page):
    for path in ["/", "/inbox", "/spend", ECHO, f"{ECHO}/transcript", f"{ECHO}/calls"]:
        page.goto(path)
        if path.endswith("calls"):
            with page.expect_navigation():
                page.locator("tbody a").first.click()
        expect(page.locator("main")).to_contain_text(MARKUP)
        assert page.locator("main script, main img").count() == 0, path
        assert page.evaluate("window.ran") is None, path
        assert not re.search("[\x1b\u202e]", page.locator("main").inner_text()), path
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#heading .badge")).to_have_text("cancelled")


def see_nothing(page):
    page.goto(LEAD)
    log_in(page, "bob")
    expect(page.get_by_role("heading")).to_have_text("There is no such agent")
    for path, words in [
        ("/", "no agents yet"),
        ("/inbox", "Nothing waits"),
        ("/spend", "No model was called"),
    ]:
        page.goto(path)
        expect(page.locator("main")).to_contain_text(words)
    page.get_by_role("button", name="Log out").click()
    expect(page.get_by_role("heading")).to_have_text("Log in")


with chromium() as browser:
    alice, faults = window(browser), []
    alice.on("console", lambda message: message.type == "error" and faults.append(message.text))
    alice.on("weberror", lambda fault: faults.append(str(fault.error)))
    alice.on("request", lambda request: request.url.startswith(FACTS["url"]) or faults.append(request.url))
    page = answer_and_watch(alice)
    search_by_keyboard(page)
    read_markup_as_text(page)
    assert not faults, faults
    see_nothing(window(browser).new_page())
