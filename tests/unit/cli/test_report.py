"""`regrow report`, as a command and in Chromium."""

import json

import pytest
from playwright.sync_api import expect

from browser import opened
from in_process_cli import regrow
from regrow.core.job import events as ev
from regrow.infra.state.curve import CurvePoint
from scripted_journals import ScriptedJob, month_on

MARKUP = "</script></pre><img src=x onerror=\"document.title='ran'\"><!-- {{ 7 * 7 }} \x1b[2J"
LAPTOP, PHONE = 1280, 390


def bad_night():
    job = ScriptedJob(4, 1, price=100).boot(600).restore(60, "new").train(3000, 5)
    job.lose("node-2", silent=3).restore(20).train(1000, 5).boot(0)
    job.crash("node-3", f"ValueError: {MARKUP}", f"Traceback\n{MARKUP}").restore(20).train(900, 5)
    logged = [{"loss": 1 / n, MARKUP: n, "norm": float("nan")} for n in range(1, 100)]
    job.points = [
        CurvePoint(
            time=job.journal[0].time + 700 + 200 * n, step=n, logged=one, samples_per_second=9
        )
        for n, one in enumerate(logged)
    ]
    return job


def test_it_says_what_broke_for_how_long_and_what_it_cost(tmp_path):
    bad_night().end().write()
    said = regrow("report", "job")
    assert "It was down for 54.0 s in 2 incidents (node fell silent: 1, script error: 1)" in said
    # Five nodes for 25,204 s, less the 5,023 s in which there was no spare.
    assert "It has cost $3,361 for 33.61 node-hours" in said
    assert "<script>" in (tmp_path / "job-report.html").read_text()
    ledger = json.loads(regrow("report", "job", "--json", "--node-hour-price", "$1"))
    assert ledger["cost"] == ledger["node_hours"]
    assert ledger["seconds"]["kept"] == pytest.approx(4900 * 5)


def test_a_job_that_has_only_just_started_has_a_report():
    ScriptedJob(1).write()
    assert "its controller is gone" in regrow("report", "job", "-o", "early.html")


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["other"], "other"),
        (["job", "-o", "missing/report.html"], "Name a file in a folder that exists"),
        (["job", "-o", "."], "must end in .html"),
        (["job", "-o", "train.py"], "must end in .html"),
        (["job", "--node-hour-price", "9,5"], "with a point for its decimals"),
        (["job", "--node-hour-price", "nan"], "must be the price of one hour"),
    ],
)
def test_bad_input(tmp_path, words, said):
    ScriptedJob(1).write()
    (script := tmp_path / "train.py").write_text("kept")
    assert said in regrow("report", *words, code=2)
    assert script.read_text() == "kept"


def test_text_that_cannot_be_encoded_is_shown_all_the_same(tmp_path):
    job = ScriptedJob(1).boot(1).restore(1, "new").train(3)
    job.record(ev.Notice(reason="\x00\u202e")).end("failed", "caf\ufffd \x00").write()
    assert "caf" in regrow("report", "job")
    assert "\x00" not in (tmp_path / "job-report.html").read_text()


def colours_of(page, canvas):
    return set(
        page.locator(canvas).evaluate(
            """canvas => {
                const {width, height} = canvas;
                const {data} = canvas.getContext("2d").getImageData(0, 0, width, height);
                const solid = [...new Set(new Uint32Array(data.buffer))]
                    .filter(x => x >= 255 * 2**24);
                const hex = x => [0, 8, 16].map(by => (256 | x >> by & 255).toString(16).slice(1));
                return solid.map(x => "#" + hex(x).join(""));
            }"""
        )
    )


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


@pytest.mark.extended
@pytest.mark.parametrize("width", [LAPTOP, PHONE])
def test_in_a_browser_it_works_offline_and_log_text_stays_text(tmp_path, width):
    bad_night().end().write()
    regrow("report", "job", "-o", report := tmp_path / "report.html")
    with opened(report.as_uri(), width) as (page, seen):
        assert fits(page)
        expect(page.locator("#summary")).to_be_in_viewport()
        expect(page.locator("#incident-2 .evidence")).to_contain_text(MARKUP[:60])
        assert (page.title(), page.locator("img").count()) == ("job: Regrow report", 0)
        assert page.locator("#series option").all_inner_texts()[1].startswith("</script>")
        assert {"#3f9e73", "#8fd0ee"} <= colours_of(page, "#lanes")
        assert all(colours_of(page, one) for one in ("#logged", "#throughput", "#sizes"))

        whole = page.inner_text("#range")
        page.locator("#incident-1").get_by_text("Show on the timeline").click()
        assert page.inner_text("#range") != whole
        assert {"#d43d3d", "#f2cb45"} <= colours_of(page, "#job")  # detect and resume
        page.locator("#incident-1 summary").click()
        page.locator("#job").click(position={"x": width / 2, "y": 28})
        expect(page.locator("#incident-1 dl")).to_be_visible()

        page.click("#whole")
        assert page.inner_text("#range") == whole
        box = page.locator("#job").bounding_box()
        page.mouse.move(box["x"] + 100, box["y"] + 45)
        page.mouse.down()
        page.mouse.move(box["x"] + 200, box["y"] + 45)
        page.mouse.up()
        assert page.inner_text("#range") != whole
    assert (seen.requests, seen.errors) == ([report.as_uri()], [])


@pytest.mark.extended
def test_a_month_of_1024_nodes_with_500_incidents_stays_small_and_readable(tmp_path):
    job = month_on(1024, 500)
    job.write()
    regrow("report", "month", "-o", report := tmp_path / "report.html")
    assert report.stat().st_size < 5e6
    with opened(report.as_uri(), LAPTOP) as (page, seen):
        assert (page.locator("details").count(), fits(page)) == (500, True)
        assert page.locator("#timeline").bounding_box()["height"] < 1000
        culprit = job.ledger().incidents[321].culprits[0]
        page.fill("#filter", f"{culprit} fell silent")
        page.locator("details:visible summary").click()
        page.locator("details:visible button").click()
        page.locator("#lanes").hover()
        expect(page.locator("#tip")).to_contain_text(f"{culprit}: ")
    assert seen.errors == []
