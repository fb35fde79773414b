"""The queue view."""

import re
from datetime import UTC, datetime

from playwright.sync_api import expect

from fairlane.core.folds.progress import Progress
from fairlane.schemas.bodies.replies import LaneReport
from fairlane.schemas.lanes import Lane
from fairlane.schemas.policy import Policy
from fairlane.telemetry.activity import Activity

from .pages import agree, fits_a_phone, press, visit

NOON = datetime(2030, 1, 31, 12, tzinfo=UTC).timestamp()
# The labels of a chart's axes are on a canvas.
NOTE_LABELS = """
    window.labels = new Set();
    const { fillText } = CanvasRenderingContext2D.prototype;
    CanvasRenderingContext2D.prototype.fillText = function (text, ...rest) {
      labels.add(text);
      fillText.call(this, text, ...rest);
    };
"""


def stalling(idle_lane):
    """Ten minutes up to noon. The standard lane stalls halfway, and inputs are embedded."""
    activity, idle = Activity(), LaneReport(**idle_lane)
    for step in range(41):
        now, progress = NOON - 15 * (40 - step), Progress("worker")
        progress.tokens[Lane.BATCH, "acme"].pooled = 15 * 100 * step
        activity.on_output(progress, now, Policy().share_rules(now, 0))
        stalled = {"depth": step, "oldest_wait_s": 15.0 * (step - 20), "first_token_p50_s": None}
        flowing = {"depth": 0, "first_token_p50_s": 0.25}
        lanes = dict.fromkeys(Lane, idle.model_copy(update=flowing))
        lanes[Lane.STANDARD] = idle.model_copy(update=stalled if step > 20 else flowing)
        activity.sample(now, lanes)
    return list(activity.history)


def test_charts_have_a_scale_clock_times_and_each_lane_s_value_at_the_point_chosen(page, site):
    points = stalling(site.acme.queue()["lanes"]["batch"])
    real = site.acme.get("/v1/queue/history").json()["models"][0]["points"][0]
    assert real["lanes"]["batch"].keys() == points[0]["lanes"]["batch"].keys()
    history = {"now": NOON, "models": [{"model": "embedder", "points": points}]}
    page.route("**/v1/queue/history", lambda route: route.fulfill(json=history))
    page.add_init_script(NOTE_LABELS)
    zone = {"timezoneId": "Asia/Kolkata"}
    page.context.new_cdp_session(page).send("Emulation.setTimezoneOverride", zone)
    visit(page, site.acme, "/jobs")
    assert page.evaluate("typeof Bokeh") == "undefined"
    page.get_by_role("link", name="Queue").click()
    expect(page.get_by_role("button", name=re.compile("Pause|Drain"))).to_have_count(0)

    model = page.get_by_label("embedder", exact=True)
    waits, tokens = (model.locator("figure", has_text=t) for t in ("first result", "Input tokens"))
    expect(waits.locator("dd")).to_have_text(["17:30:00", "250 ms", "oldest 5 min", "250 ms"])
    expect(tokens.locator("dd")).to_have_text(["17:30:00", "0", "0", "4,000"])
    waits.get_by_role("slider").focus()
    page.keyboard.press("ArrowLeft")
    expect(tokens.locator("dd")).to_have_text(["17:29:45", "0", "0", "3,900"])
    page.keyboard.press("Home")
    said = "17:20:00: interactive 250 ms, standard 250 ms, batch 250 ms"
    expect(waits.get_by_role("slider")).to_have_attribute("aria-valuetext", said)
    # The middle of 15 minutes.
    tokens.get_by_role("slider").hover()
    expect(tokens.locator("dd")).to_have_text(["17:22:30", "0", "0", "1,000"])
    wanted = ["17:20", "17:25", "100 ms", "2 min", "4k"]
    page.wait_for_function("wanted => wanted.every((each) => labels.has(each))", arg=wanted)
    fits_a_phone(page)


def test_an_admin_pauses_a_lane_and_drains_a_worker_and_sees_why_a_job_waits(page, site):
    page.route("**/bokeh/*", lambda route: route.abort())
    visit(page, site.ops, "/queue")
    model = page.get_by_label("tiny", exact=True)
    lane, worker = model.get_by_label("standard lane"), model.locator("tbody tr")
    press(lane, "Pause")
    agree(page, "Pause the standard lane?")
    expect(lane).to_contain_text("paused")
    job = site.acme.submit({"prompt": "private"})
    press(worker, "Drain")
    agree(page, f"Drain {site.ops.queue()['workers'][0]['id']}?")
    expect(worker).to_contain_text("drained")
    expect(lane).to_contain_text("Waiting1")
    press(worker, "Resume")
    expect(worker.locator(".badge")).to_have_text("up")

    page.get_by_role("link", name="Jobs").click()
    page.get_by_label("Whose jobs").select_option("all")
    page.get_by_role("link", name=job["id"][4:14]).click()
    expect(page.locator("#job")).to_contain_text("the standard lane is paused")
    assert "private" not in page.content()
    page.get_by_role("link", name="Queue").click()
    press(lane, "Resume")
    assert site.acme.outcome(job)["status"] == "completed"


def test_the_chart_library_is_compressed_and_kept_by_the_browser(site):
    first = site.ops.get(path := "/dashboard/bokeh/bokeh.min.js")
    assert first.num_bytes_downloaded < len(first.content) / 3
    assert site.ops.get(path, headers={"If-None-Match": first.headers["ETag"]}).status_code == 304
    assert site.ops.get(path, headers={"Accept-Encoding": "identity"}).content == first.content
    assert site.ops.get("/dashboard/bokeh/compiler.js").status_code == 404
