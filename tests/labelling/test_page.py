"""The page's flows in headless Chromium. Any error in the page, and any request to another address, fails a test."""

import errno
import os
import shutil

import pytest
from colour_model import BERRIES, LEAF, LOOK_ALIKE, SIZE
from playwright.sync_api import expect, sync_playwright

from rarebox.data.formats import labelme
from rarebox.data.loading.load import load_dataset

expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


class Tab:
    def __init__(self, page):
        self.page, self.press = page, page.keyboard.press
        self.labels, self.proposals = (page.locator(f":is(#boxes, #selection) > .{k}") for k in ("label", "proposal"))

    def at(self, x, y):
        """Return where a point of the image is on the page."""
        expect(self.page.locator("#picture")).to_be_visible()
        picture = self.page.locator("#picture").bounding_box()
        return picture["x"] + x * picture["width"] / SIZE[0], picture["y"] + y * picture["height"] / SIZE[1]

    def drag(self, x0, y0, x1, y1):
        start, end = self.at(x0, y0), self.at(x1, y1)
        self.page.mouse.move(*start)
        self.page.mouse.down()
        self.page.mouse.move(*end)
        self.page.mouse.up()

    def click(self, box, **options):
        self.page.mouse.click(*self.at((box[0] + box[2]) / 2, (box[1] + box[3]) / 2), **options)

    def name(self, text):
        self.page.get_by_placeholder("Class name").fill(text)
        self.press("Enter")

    def button(self, name):
        return self.page.get_by_role("button", name=name)

    def shows(self, text):
        expect(self.page.get_by_text(text).first).to_be_visible()

    def saved(self):
        expect(self.page.locator("#save-status")).to_have_text("Saved")


@pytest.fixture
def visit(browser, project, serve):
    """Opens a tab on one of the project's images."""
    url, faults = serve(project).url, []
    context = browser.new_context(viewport={"width": 1280, "height": 720})
    context.on("weberror", lambda error: faults.append(error.error))
    context.on("request", lambda request: request.url.startswith(url) or faults.append(request.url))

    def visit(name="0.png"):
        page = context.new_page()
        page.goto(url + "#" + next(id for id, image in project.store.images.items() if image.name == name))
        return Tab(page)

    yield visit
    context.close()
    assert not faults


def boxes(project, name="0.png"):
    return sorted((label, [round(value) for value in box]) for box, _, label in project.boxes(name))


def test_first_box_proposals_and_one_key_to_the_most_useful_image(visit, project):
    tab = visit()
    tab.shows("Drag a box around one object")
    tab.drag(*BERRIES[0])
    tab.name("berry")
    expect(tab.proposals).to_have_count(2)
    assert boxes(project) == [("berry", list(BERRIES[0]))]
    tab.page.get_by_role("slider").fill("0.2")
    expect(tab.proposals).to_have_count(3)
    tab.click(LOOK_ALIKE, button="right")
    expect(tab.proposals).to_have_count(2)
    tab.shows("Up to date")
    tab.page.get_by_role("slider").fill("0.5")
    tab.click(LEAF)
    tab.press("Enter")
    expect(tab.page.locator("#toolbar h1")).to_have_text("3.png")
    expect(tab.proposals).to_have_count(3)
    (sample,) = load_dataset(project).samples
    assert len(sample.labels) == 3 and sample.complete == {"berry"} and sample.rejected == (("berry", LOOK_ALIKE),)
    tab.click(BERRIES[2], button="right")
    tab.press("Enter")
    expect(tab.page.locator(".figure b")).to_have_text(["2 of 3", "2 of 2"])


def test_mouse_edits_under_zoom_and_pan_are_undone_and_redone(visit, project):
    project.set_boxes("0.png", [LEAF], ["leaf"], complete=False)
    tab = visit()
    width = tab.at(400, 0)[0] - tab.at(0, 0)[0]
    tab.page.mouse.move(*tab.at(90, 210))
    tab.page.mouse.wheel(0, -300)
    expect(tab.page.locator("#picture")).not_to_have_css("width", f"{width:g}px")
    before = tab.at(0, 0)
    tab.page.keyboard.down("Space")
    tab.drag(90, 210, 110, 190)
    tab.page.keyboard.up("Space")
    assert tab.at(0, 0)[0] > before[0] and tab.at(400, 0)[0] - tab.at(0, 0)[0] > 1.5 * width
    tab.click(LEAF)
    tab.drag(90, 210, 100, 200)
    tab.drag(150, 230, 160, 235)
    tab.saved()
    assert boxes(project) == [("leaf", [50, 170, 160, 235])]
    tab.press("s")
    expect(tab.button("Undo: Snap a box")).to_be_visible()
    assert boxes(project) == [("leaf", list(LEAF))]
    tab.page.reload()
    for title in ("Snap a box", "Resize a box"):
        tab.button(f"Undo: {title}").click()
    tab.shows("Undone: Resize a box")
    assert boxes(project) == [("leaf", [50, 170, 150, 230])]
    tab.press("Control+Shift+z")
    tab.shows("Redone: Resize a box")
    assert boxes(project) == [("leaf", [50, 170, 160, 235])]


def test_the_keyboard_alone_accepts_rejects_relabels_moves_and_browses(visit, project):
    project.set_boxes("1.png", [BERRIES[0]], ["berry"])
    tab = visit()
    expect(tab.proposals).to_have_count(3)
    for key in ("j", "a", "x", "l"):
        tab.press(key)
    tab.name("cherry")
    expect(tab.labels).to_have_count(2)
    for key in ("ArrowRight", "Shift+ArrowDown", "c"):
        tab.press(key)
    tab.saved()
    assert boxes(project) == [("berry", list(BERRIES[0])), ("cherry", [281, 40, 341, 101])]
    tab.press("ArrowRight")
    expect(tab.page.locator("#toolbar h1")).to_have_text("1.png")
    tab.page.get_by_label("Filter").select_option("With cherry")
    expect(tab.page.locator(".image-row .name")).to_have_text(["0.png"])
    tab.page.get_by_label("Filter").select_option("All images")
    tab.press("/")
    tab.page.keyboard.type("3.\n")
    expect(tab.page.locator("#toolbar h1")).to_have_text("3.png")


def test_the_grid_confirms_and_rejects_crops_of_all_images(visit, project):
    project.set_boxes("0.png", [BERRIES[0]], ["berry"])
    tab = visit()
    tab.shows("Complete: every object")
    tab.shows("Up to date")
    tab.press("r")
    expect(tab.page.locator(".tile")).to_have_count(12)
    tab.page.locator(".tile").nth(9).click(modifiers=["Shift"])
    tab.button("Confirm 9, reject 3").click()
    tab.shows("No more proposals")
    samples = load_dataset(project).samples
    assert [(len(sample.labels), len(sample.rejected)) for sample in samples] == [(1, 0), (3, 1), (3, 1), (3, 1)]
    tab.button("Labels").click()
    tab.page.locator(".tile").first.click()
    tab.button("Delete 1").click()
    tab.shows("9 boxes")


def test_names_stay_text_through_renaming_merging_and_deleting(visit, project):
    markup = "<img src=x onerror=alert(1)>"
    project.set_boxes("0.png", [BERRIES[0], BERRIES[1], LEAF], [markup, "cherry", "leaf"])
    tab = visit()
    for name, item, answer, confirmation, left in [
        ("cherry", "Merge into…", markup, "Merge", [markup, "leaf"]),
        ("leaf", "Rename…", "blade", None, [markup, "blade"]),
        ("blade", "Delete…", None, "Delete", [markup]),
    ]:
        tab.button(f"delete {name}").click()
        tab.button(item).click()
        if answer:
            tab.name(answer)
        if confirmation:
            tab.page.get_by_role("button", name=confirmation, exact=True).click()
        expect(tab.page.locator(".class-row .name")).to_have_text(left)
    assert load_dataset(project).box_counts() == {markup: 2}


def test_two_tabs_add_up(visit, project):
    project.editor.add_class("thing")
    first, second = visit(), visit()
    first.drag(*LEAF)
    second.shows("changed in another tab")
    second.drag(*LOOK_ALIKE)
    expect(first.labels).to_have_count(2)
    assert len(project.boxes("0.png")) == 2


def test_an_edit_on_a_full_disk_is_shown_as_unsaved_and_outlasts_the_tab(visit, project, monkeypatch):
    def full(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    project.editor.add_class("leaf")
    tab = visit()
    with monkeypatch.context() as patch:
        patch.setattr(labelme, "write", full)
        tab.drag(*LEAF)
        tab.shows("No space left on device")
        expect(tab.page.locator("#save-status")).to_have_text("Not saved")
        tab.page.close()
    assert boxes(project) == []
    visit().shows("are saved now")
    assert boxes(project) == [("leaf", list(LEAF))]


def test_a_new_page_takes_over_the_edits_of_a_disconnected_one(visit, project):
    project.editor.add_class("leaf")
    old = visit()
    old.at(0, 0)
    old.page.route("**/api/*", lambda route: route.abort())
    old.drag(*LEAF)
    old.shows("1 edit not saved")
    old.page.wait_for_timeout(500)  # until it has polled
    new = visit()
    new.shows("are saved now")
    new.press("Control+z")
    new.shows("Undone")
    old.page.unroute("**/api/*")
    expect(old.page.get_by_role("alert")).to_be_empty()
    assert boxes(project) == []


def test_a_damaged_image_says_so_and_the_rest_train_and_export(visit, project, photos):
    project.set_boxes("1.png", [BERRIES[0]], ["berry"])
    (photos / "0.png").write_bytes((photos / "0.png").read_bytes()[:200])
    tab = visit()
    tab.shows("This image cannot be labelled")
    tab.button("Train and export").click()
    (project.store.folder / "hang").touch()
    train = tab.page.get_by_role("button", name="Train", exact=True)
    train.click()
    tab.shows("3 of 10")
    tab.button("Cancel").click()
    tab.shows("Cancelled.")
    (project.store.folder / "hang").unlink()
    train.click()
    with tab.page.expect_download() as download:
        tab.page.get_by_role("link", name="Counts as CSV").click()
    assert download.value.path().read_text() == "file_name,berry"
    tab.button("YOLO").click()
    tab.button("Export 1 image").click()
    tab.shows("Wrote 1 image")
    assert load_dataset(project.store.folder / "exports" / "yolo-1").box_counts() == {"berry": 1}
