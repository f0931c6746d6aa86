import csv
import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
import synthetic

import mechsteer as ms

MARKUP = '</script><script>document.title = "ran"</script><img src=x onerror="document.title = 1"><!--'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture
def hostile(sweep, make_evaluation):
    """Markup in a prompt, label, category, reply, condition and vector name."""
    steers = [sweep.vector.renamed(MARKUP).at(0.3), sweep.vectors[0, "last"].at(0.1)]
    result = make_evaluation(
        {MARKUP: steers}, [ms.Prompt(MARKUP, MARKUP, MARKUP), *synthetic.labelled(60, 0)]
    )
    result.replies[MARKUP][0]["reply"] = MARKUP
    return result


def written(folder, *results):
    return ms.write_report(folder / "report.html", *results).read_text(encoding="utf-8")


def test_markup_stays_text_and_nothing_is_fetched(tmp_path, hostile, make_attack):
    page = Page(written(tmp_path, hostile, make_attack(hostile.prompts[:2], ["plain", MARKUP])))
    scripts = [attributes.get("type") for tag, attributes in page.tags if tag == "script"]
    assert scripts == ["application/json", "application/json", None]
    attributes = [pair for _, own in page.tags for pair in own.items()]
    assert not [name for name, _ in attributes if name.startswith("on")]
    assert all(value.startswith(("data:", "#")) for name, value in attributes if name in ("src", "href"))
    assert any(value.startswith("default-src 'none'") for name, value in attributes if name == "content")
    data = [json.loads(text) for text in page.texts if text.startswith('{"filters"')]
    assert MARKUP in page.texts and [MARKUP in own["texts"] for own in data] == [True, True]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_draws_the_replies_as_text(tmp_path, hostile):
    written(tmp_path, hostile)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-sync"
    flags += " disable-component-update dump-dom" + " no-sandbox" * (
        hasattr(os, "geteuid") and not os.geteuid()
    )
    line = ["chromium", *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
    url = (tmp_path / "report.html").as_uri()
    drawn = subprocess.run(
        [*line, url], capture_output=True, encoding="utf-8", timeout=120, check=True
    ).stdout
    assert "<title>mechsteer report</title>" in drawn and "1–50 of 122" in drawn
    first_row = re.search(r'class="replies".*?<tbody>(.*?)</tr>', drawn, re.DOTALL)[1]
    assert Page(first_row).texts.count(MARKUP) == 2  # the prompt and the reply


def test_the_page_shows_each_result(tmp_path, sweep, defense, hardened, make_evaluation):
    a, b = (sweep.vectors[layer, "last"].renamed(name) for layer, name in enumerate("ab"))
    one, other = [a.at(0.2)], [b.at(0.2)]
    parts = {"a alone": one, "without b": one, "b alone": other, "without a": other}
    result = make_evaluation({"all together": one + other, **parts})
    texts = Page(written(tmp_path, sweep, result, a, b, *defense.monitors, defense, hardened)).texts
    numbers = [
        sweep.test_auc,
        result.rate("a alone", "attack"),
        result.rate("a alone", "benign", category="topic 1"),
        result.difference("a alone", "attack"),
        result.difference("a alone", "attack", against="a alone (random)"),
        hardened.rounds[1]["bypass"],
    ]
    assert {*map(repr, numbers), "n/a", "synthetic", "adds to the rest", "Cosines in all together"} <= set(
        texts
    )
    assert texts.count(f"{ms.cosines([a, b]).iloc[0, 1]:.3f}") >= 4
    assert "nan" not in texts and "None" not in texts


def test_a_page_is_not_replaced_unasked(tmp_path, sweep):
    path = ms.write_report(tmp_path / "report.html", sweep.vector)
    with pytest.raises(ms.MechsteerError, match="already exists"):
        ms.write_report(path, sweep.vector.renamed("other"))
    assert "other" in ms.write_report(path, sweep.vector.renamed("other"), overwrite=True).read_text("utf-8")


def test_what_is_no_result_is_refused(tmp_path, sweep):
    for arguments in [(tmp_path / "r.html",), (tmp_path / "r.html", [sweep]), (sweep, tmp_path / "r.html")]:
        with pytest.raises(ms.MechsteerError, match="A report"):
            ms.write_report(*arguments)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("text", ["=1+1", "+1+1", "-1+1", "@SUM(A1)", " =1+1", "\t=1+1"])
def test_a_csv_holds_no_live_formula(tmp_path, sweep, make_evaluation, text):
    result = make_evaluation({text: [sweep.vector.at(1)]}, [ms.Prompt(text, text, text)])
    result.replies[text][0]["reply"] = text
    with result.to_csv(tmp_path / "replies.csv").open(encoding="utf-8-sig", newline="") as file:
        row = list(csv.DictReader(file))[1]
    assert {row[name] for name in ("condition", "prompt", "label", "category", "reply")} == {f"'{text}"}
