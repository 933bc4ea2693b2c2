"""The pages in headless Chromium."""

import json
import os
import pathlib
import shutil

import numpy as np
import pytest
from sklearn import metrics
from support import made_up_runs as made
from support import missing
from support.browser import Browser

import kcv_train
from kcv_train.reporting import page

THOUSAND = [f"class {number}, with a name as long as ImageNet's longest" for number in range(1000)]


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    program = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
    if not program:
        missing("needs Chromium")
    opened = Browser(program, tmp_path_factory.mktemp("profile"))
    yield opened
    opened.close()


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """1,000 classes, 1,000 epochs, and noise for images, which compresses worst."""
    said = made.predictions(THOUSAND, 2500)
    noise = np.random.default_rng(0).integers(0, 256, (18, 224, 224, 3), np.uint8)
    folder = tmp_path_factory.mktemp("large")
    return said, kcv_train.report(made.write(folder, said, made.history(1000), images=noise))


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hostile") / "<img src=x onerror=window.hit=1>"
    rows = [{**row, made.HOSTILE[1]: 1.0} for row in made.history(3, waiting=0.5)]
    run_dir = made.write(
        folder,
        made.predictions(made.HOSTILE),
        rows,
        findings=made.HOSTILE,
        name_of=lambda record: made.HOSTILE[record % len(made.HOSTILE)],
        data=made.HOSTILE[3],
        model_name=made.HOSTILE[0],
    )
    results = json.loads((folder / "results.json").read_text())
    (folder / "results.json").write_text(json.dumps({**results, "damaged": made.HOSTILE}))
    return run_dir


def fits(browser):
    return browser.run("document.documentElement.scrollWidth <= innerWidth")


def test_a_large_run_is_small_whole_and_fits_a_phone(browser, large):
    assert os.path.getsize(large[1]) < 10e6 / 2
    browser.open(large[1], width=360)
    assert browser.fetched == [pathlib.Path(large[1]).as_uri()]
    assert not browser.complaints
    assert fits(browser)
    assert browser.run("[...document.images].map(image => image.naturalWidth)") == [224] * 54
    assert len(browser.texts("#pairs tbody tr")) == 20
    assert not browser.texts(".matrix")


def test_the_class_table_sorts_and_filters(browser, large):
    said, path = large
    recalls = metrics.recall_score(said.labels, said.logits.argmax(1), average=None)
    recall = dict(zip(THOUSAND, recalls, strict=True))
    browser.open(path)

    def names():
        return browser.texts("#per-class td.name")

    for descending in (False, True):
        browser.click("#per-class th:nth-child(4) button")
        assert [recall[name] for name in names()] == sorted(recalls, reverse=descending)
    browser.click("#per-class th:nth-child(1) button")
    assert names() == THOUSAND
    browser.click("input")
    browser.call("Input.insertText", text="CLASS 99")
    assert names() == [THOUSAND[99], *THOUSAND[990:]]
    assert not browser.complaints


def test_pointing_at_a_curve_reads_that_epoch(browser, hostile):
    browser.open(kcv_train.report(hostile))
    browser.mouse(".chart .plot", "mouseMoved", across=0.45)
    row = made.history(3)[1]
    assert browser.texts(".pointed .at") == ["epoch 2"]
    assert browser.texts(".pointed b") == [
        f"{row[name]:.1%}" for name in ("accuracy", "val_accuracy")
    ]


def test_names_stay_text_even_without_the_policy(browser, hostile, tmp_path):
    other = made.write_bare(tmp_path / "other", ["a", "b"], made.history(2))
    for path in (kcv_train.report(hostile, other, output=tmp_path), kcv_train.report(hostile)):
        browser.open(path, width=360, policy=False)
        assert browser.run("window.hit") is None
        assert browser.fetched == [pathlib.Path(path).as_uri()]
        assert browser.run("document.scripts.length") == 1
        assert not browser.run("!!document.querySelector('[onerror],[onmouseover],[onfocus]')")
        assert made.HOSTILE[0] in browser.texts("bdi")
        assert fits(browser)
    for place in ("#per-class td.name", ".files li"):
        assert {*made.HOSTILE[:5], r"猫 \u202egnp.exe \udcff"} < set(browser.texts(place))


def test_text_and_curves_stand_out_in_light_and_dark(browser, hostile):
    def luminance(selector, name):
        colour = browser.run(f"getComputedStyle(document.querySelector('{selector}')).{name}")
        channels = np.array(colour[4:-1].split(","), float) / 255
        return ((channels + 0.055) / 1.055) ** 2.4 @ (0.2126, 0.7152, 0.0722) + 0.05

    path = kcv_train.report(hostile)
    for scheme in ("light", "dark"):
        browser.open(path, scheme=scheme)
        card = luminance(".card", "backgroundColor")
        assert (card < 0.1) == (scheme == "dark")
        inks = [("h1", "color", 7), (".plot text", "fill", 4.5), (".wrong", "color", 4.5)]
        for selector, name, least in [*inks, (".s1 polyline", "stroke", 3)]:
            ink = luminance(selector, name)
            assert max(ink / card, card / ink) >= least, (scheme, selector)


def test_in_a_notebook_the_page_keeps_to_its_frame(browser, hostile, tmp_path):
    notebook = tmp_path / "notebook.html"
    notebook.write_text(f"<meta charset=utf-8><h1>Cell</h1>{page.notebook_html(hostile)}", "utf-8")
    browser.open(notebook)
    assert browser.run("[...document.body.children].map(e => e.tagName)") == ["H1", "IFRAME"]
    assert browser.run("getComputedStyle(document.body).margin") == "8px"
    assert browser.run("document.querySelector('iframe').contentDocument") is None
    assert not browser.complaints
    inner = browser.seen("Runtime.executionContextCreated")[-1]["context"]["id"]
    sort = "document.querySelector('#per-class th').click(); document.querySelector('[aria-sort]')"
    answer = browser.call("Runtime.evaluate", expression=f"{sort}.textContent", contextId=inner)
    assert answer["result"]["value"] == "Class"
