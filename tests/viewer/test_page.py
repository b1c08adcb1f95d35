"""The page in headless Chromium. With REF3D_SCREENSHOTS=DIR, these also leave pictures of it."""

import os
import shutil

import pytest
import traces

import ref3d

pytestmark = pytest.mark.browser

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    chapters = {"tensors <i>": folder / "a.json", "training": folder / "b.json"}
    ref3d.launch(traces.tensors, 2, trace=chapters["tensors <i>"])
    ref3d.launch(traces.training, 8, trace=chapters["training"])
    (page := ref3d.view(chapters)).save(folder / "page.html")
    return page, (folder / "page.html").as_uri()


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)


@pytest.fixture
def page(browser, made, request):
    page, errors, requests = browser.new_page(viewport={"width": 1280, "height": 720}), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))
    page.on("request", lambda each: requests.append(each.url))
    page.goto(made[1])
    yield page
    if folder := os.environ.get("REF3D_SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{request.node.name}.png")
    assert (errors, requests) == ([], [made[1]])


def test_a_step_shows_its_line_sentence_numbers_and_arrows(page):
    page.get_by_text("all_reduce on tp").click()
    assert "because relu needs the value of its operand x" in page.inner_text("#sentence")
    assert "(x @ w).relu()" in page.inner_text(".running")
    cells = [cell.split() for cell in page.locator("#tensors td").all_inner_texts()]
    assert cells == [["rank", "0", "3"], ["rank", "1", "3"], ["ranks", "0,", "1", "6"]]
    assert page.locator("#mesh .arrow").count() == 2


def test_keys_buttons_slider_and_play_all_move(page):
    def position():
        return int(page.inner_text("#count").split()[0])

    page.keyboard.press("ArrowLeft")
    page.keyboard.press("ArrowRight")
    page.click("#forward")
    assert position() == 3
    page.locator("#slider").fill("5")
    page.keyboard.press("ArrowLeft")
    assert position() == 5
    page.keyboard.press(" ")
    page.wait_for_selector("#count:has-text('7 /')")
    page.click("#play")
    page.keyboard.press("End")
    assert "0 → 1, 1 → 0" in page.inner_text("#sentence")


def test_names_and_source_stay_text(page):
    assert traces.HOSTILE in page.inner_text("#tensors figcaption")
    assert "</script><img" in page.inner_text("#source")
    assert (page.locator("img, header i").count(), page.title()) == (0, "tensors <i> · ref3d")


def test_a_3d_step_is_folded_by_action_and_layer(page):
    page.select_option("#chapter", index=1)
    assert page.locator("#outline li").count() < 25
    page.get_by_text("F0 on stage 1").click()
    assert page.locator("#timeline .current").all_inner_texts() == ["F0"]
    assert "33%" in page.inner_text("#bubble")
    assert page.locator("#mesh g:not(.resting)").count() == 4
    assert page.locator("#memory .activations").count() == 8
    page.keyboard.press("ArrowDown")
    assert page.inner_text("#path") == "step 1 › F0 on stage 1 › blocks.1"
    page.keyboard.press("ArrowDown")
    page.keyboard.press("ArrowUp")
    assert page.inner_text("#path").endswith("blocks.1")
    page.select_option("#clock", "measured")
    assert page.locator("#timeline .row").count() == 8


def test_every_step_can_be_shown(page):
    page.select_option("#chapter", index=1)
    sentences = page.evaluate("""() => {
        const all = (steps) => steps.flatMap((step) => [step, ...all(step.children)]);
        all(chapter.steps).forEach((step) => (step.open = step.children.length > 0));
        unfold();
        return visible.map((step) => (show(step), byId("sentence").textContent));
    }""")
    assert len(sentences) > 200
    assert all(sentence.endswith(".") for sentence in sentences)


def test_it_works_inline_as_a_notebook_shows_it(browser, made):
    page = browser.new_page()
    page.set_content(made[0]._repr_html_())
    frame = page.frame_locator("iframe")
    frame.locator("#forward").click()
    assert frame.locator("#count").inner_text().startswith("2 /")
