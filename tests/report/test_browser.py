"""The report in headless Chromium, with no network and no WebGL."""

import shutil
from itertools import combinations
from pathlib import Path

import pytest
from click.testing import CliRunner
from scenario_kit import tiny_lm, unit_costs
from serving_kit import served_8b

import pipesim
from pipesim.cli import main

pytestmark = pytest.mark.browser

PLOT = "document.querySelector('.timeline')"
TESTS = Path(__file__).parents[1]
PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}
AFTER_A_CLICK_MS = 400


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        path = shutil.which("chromium")
        yield playwright.chromium.launch(executable_path=path, args=["--disable-3d-apis"])


@pytest.fixture(scope="module")
def open_page(browser, tmp_path_factory):
    """Opens the report of results, or of a command line."""
    folder, contexts = tmp_path_factory.mktemp("reports"), []

    def open_report(first, *others, **device):
        report, troubles = folder / f"{len(contexts)}.html", []
        if isinstance(first, str):
            CliRunner().invoke(main, [first, *others, "--report", str(report)])
        else:
            first.save_report(report, others)
        device = {"viewport": {"width": 1280, "height": 1400}} | device
        permissions = ["clipboard-read", "clipboard-write"]
        contexts.append(browser.new_context(offline=True, permissions=permissions, **device))
        page = contexts[-1].new_page()
        page.troubles = troubles
        page.set_default_timeout(60_000)
        page.on("pageerror", troubles.append)
        page.on("dialog", lambda dialog: (troubles.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda line: line.type == "error" and troubles.append(line.text))
        page.on("request", lambda ask: ask.url.startswith("http") and troubles.append(ask.url))
        page.goto(report.as_uri())
        page.wait_for_selector("body[data-ready]")
        assert page.locator("figure").count() == page.locator(".js-plotly-plot").count()
        return page

    return open_report


def close(page):
    """It must have fetched and broken nothing."""
    page.context.close()
    assert page.troubles == []


@pytest.fixture
def opened(open_page):
    pages = []
    yield lambda *what, **device: pages.append(open_page(*what, **device)) or pages[-1]
    for page in pages:
        close(page)


@pytest.fixture(scope="module")
def shared_timeline(open_page):
    yield (page := open_page(pipesim.estimate(unit_costs(4, 8))))
    close(page)


@pytest.fixture
def timeline(shared_timeline):
    """Of 1F1B with unit costs, zoomed out and following nothing."""
    shared_timeline.keyboard.press("Escape")
    tool(shared_timeline, "Reset").click()
    return shared_timeline


@pytest.fixture(scope="module")
def phone(open_page):
    """Most kinds of result on one narrow page."""
    stages = tiny_lm(model__transformer__layers=16, pipeline__chunks=4)
    stages["pipeline"]["schedule"] = "interleaved-1f1b"
    results = [
        pipesim.run(stages | {"runtime": {"tie_gradient": "none"}}),
        pipesim.estimate(served_8b(parallel__pipeline=2)),
        pipesim.sweep(tiny_lm(), {"batch.seq": [4, 8], "batch.micro_batch_size": [1, 2]}),
        pipesim.import_job(sorted((TESTS / "importing/traces/1f1b_slow_rank").iterdir())),
        compared("case06"),
    ]
    yield (page := open_page(*results, **PHONE))
    close(page)


def compared(case):
    reference, *ranks = sorted((TESTS / "parity/dumps" / case).iterdir(), reverse=True)
    return pipesim.compare(ranks, reference)


def with_memory(size_bytes, **keys):
    return tiny_lm(
        hardware__device={"preset": "h100-sxm", "memory": size_bytes, "reserved": 0}, **keys
    )


def tool(page, name):
    return page.locator("figure:has(.timeline)").first.get_by_role("button", name=name, exact=True)


def place(page, time, device):
    """On the screen."""
    box = page.locator(".timeline .nsewdrag").first.bounding_box()
    (start, end), (bottom, top) = (page.evaluate(f"{PLOT}.layout.{a}axis.range") for a in "xy")
    return (
        box["x"] + box["width"] * (time - start) / (end - start),
        box["y"] + box["height"] * (device - top) / (bottom - top),
    )


def hovering_shows(page, time, device, text):
    page.mouse.move(*place(page, time, device))
    page.locator(".tip:visible", has_text=text).wait_for()


def drag(page, start, end):
    first, last = place(page, start, 0), place(page, end, 0)
    page.mouse.move(*first)
    page.mouse.down()
    page.mouse.move(*last, steps=3)
    page.mouse.up()


def wait_for_status(page, text):
    page.locator("output", has_text=text).wait_for()


def wait_to_follow(page, batch):
    page.wait_for_function(
        f"() => document.querySelector('input[type=number]').value === '{batch}'"
    )


def traces(page, expression):
    return page.evaluate(f"{PLOT}.data.flatMap((trace) => {expression})")


def texts(within, selector):
    return within.locator(selector).all_text_contents()


def boxes(within, selector):
    return within.locator(selector).evaluate_all(
        "all => all.map((each) => each.getBoundingClientRect().toJSON()).filter((box) => box.width)"
    )


def overlap(a, b):
    across = min(a["right"], b["right"]) - max(a["left"], b["left"])
    return across > 0.5 and min(a["bottom"], b["bottom"]) - max(a["top"], b["top"]) > 0.5


def section(page, title):
    return page.locator("section", has=page.get_by_role("heading", name=title, exact=True))


def test_the_answers_stand_apart_from_what_was_expected(opened):
    foretold = {"parity": "fail"}
    broken = pipesim.run(tiny_lm(runtime__tie_gradient="none", expect=foretold))
    page = opened(broken, pipesim.run(tiny_lm(expect=foretold)))
    before, after = page.locator("#part-2"), page.locator("#part-3")
    assert (
        texts(before, ".tile span")
        == texts(after, ".tile span")
        == ["Parity", "Step time", "Memory"]
    )
    assert (texts(before, ".tile.bad strong"), texts(before, ".expect span")) == (["FAIL"], ["met"])
    assert (texts(after, ".tile.bad"), texts(after, ".expect .bad")) == ([], ["NOT MET"])
    assert page.locator(".expect .good").count() == 0
    assert texts(before, "h2")[:3] == ["Parity", "Timeline", "Memory"]
    assert "DIFFERS" in before.locator("tr.bad").first.text_content()
    common = page.locator("#part-1 .timeline").evaluate_all(
        "all => all.map((p) => p.layout.xaxis.range)"
    )
    assert len(common) == 2 and common[0] == common[1]


def test_a_comparison_has_a_readable_timeline_of_each_and_loses_no_scenario(opened):
    page = opened("run", "weight_sharing", "profiled_costs", "ties_in_different_orders", "absent")
    assert page.locator(".timeline").count() == 2
    for part in ("#part-2", "#part-3"):
        (area,), bars = (
            boxes(page, f"{part} .timeline {each}") for each in (".nsewdrag", ".bars path")
        )
        assert max(bar["right"] for bar in bars) == pytest.approx(area["right"], abs=2)
    deadlocked, absent = texts(section(page, "Answers"), "tr.bad")
    assert "DEADLOCKS" in deadlocked and "DID NOT RUN" in absent
    with pytest.raises(pipesim.DeadlockError) as deadlock:
        pipesim.run("ties_in_different_orders")
    assert texts(page, ".cycle li") == deadlock.value.cycle


def test_the_timeline_hovers_and_follows(timeline):
    hovering_shows(timeline, 5, 3, "3B0: backward, stage 3, micro-batch 0")
    hovering_shows(timeline, 1, 0.5, "activation of micro-batch 0")
    timeline.mouse.click(*place(timeline, 5, 3))
    wait_to_follow(timeline, 0)
    lit = traces(timeline, "trace.text?.filter((_, bar) => trace.marker?.opacity[bar] === 1) ?? []")
    assert lit == ["0"] * 8
    assert len(traces(timeline, "trace.name === 'transfer' ? trace.x : []")) == 3 * 6
    timeline.get_by_label("Critical path").check()
    path = traces(timeline, "trace.name === 'critical path' ? trace.x : []")
    assert (path[0], path[-1]) == (0, 33)


def test_a_pass_takes_a_click_at_the_end_of_a_transfer(timeline):
    timeline.mouse.click(*place(timeline, 2.05, 0.67))
    wait_to_follow(timeline, 1)


@pytest.mark.parametrize(
    "clear",
    [
        lambda page: tool(page, "Clear").click(),
        lambda page: page.keyboard.press("Escape"),
        lambda page: page.mouse.click(*place(page, 1, 3)),
    ],
    ids=["button", "escape", "idle time"],
)
def test_the_selection_can_be_cleared(timeline, clear):
    timeline.get_by_label("Follow micro-batch").fill("2")
    clear(timeline)
    wait_to_follow(timeline, "")
    assert set(traces(timeline, "trace.marker?.opacity ?? []")) == {1}


@pytest.mark.parametrize("pause_ms", [0, AFTER_A_CLICK_MS], ids=["quick", "slow"])
def test_a_double_click_zooms_out_and_follows_no_other_micro_batch(timeline, pause_ms):
    timeline.get_by_label("Follow micro-batch").fill("2")
    drag(timeline, 0.2, 1.8)
    wait_for_status(timeline, "3 actions in view")
    timeline.mouse.click(*place(timeline, 0.5, 0))
    timeline.wait_for_timeout(pause_ms)
    timeline.mouse.down(click_count=2)
    timeline.mouse.up(click_count=2)
    wait_for_status(timeline, "64 actions in view")
    timeline.wait_for_timeout(AFTER_A_CLICK_MS)
    assert timeline.get_by_label("Follow micro-batch").input_value() == "2"


def test_pan_lasts_until_it_is_turned_off(timeline):
    tool(timeline, "+").click()
    tool(timeline, "Pan").click()
    for start in (10.25, 12.25):
        drag(timeline, 20, 18)
        timeline.wait_for_function(f"() => Math.abs({PLOT}.layout.xaxis.range[0] - {start}) < 0.1")
        assert timeline.evaluate(f"{PLOT}.layout.xaxis.range[1]") == pytest.approx(
            start + 16.5, abs=0.1
        )
    tool(timeline, "Pan").click()
    drag(timeline, 18, 20)
    timeline.wait_for_function(f"() => {PLOT}.layout.xaxis.range[1] < 21")


def test_a_chart_saves_as_a_picture(timeline):
    with timeline.expect_download() as download:
        tool(timeline, "PNG").click()
    assert Path(download.value.path()).read_bytes().startswith(b"\x89PNG")


def test_the_dark_theme_follows_the_system_and_the_button(timeline):
    def wait_for(is_dark):
        timeline.wait_for_function(
            """(isDark) => {
              const dark = (colour) => Number(colour.match(/\\d+/)[0]) < 128;
              const { backgroundColor, color } = getComputedStyle(document.body);
              const fits = (back, ink) => dark(back) === isDark && dark(ink) !== isDark;
              const style = (plot, part) => plot.querySelector(part).style;
              const plotFits = (plot) =>
                fits(style(plot, "svg").background, style(plot, ".xtick text").fill);
              const plots = [...document.querySelectorAll(".plot")];
              return fits(backgroundColor, color) && plots.every(plotFits);
            }""",
            arg=is_dark,
        )

    wait_for(False)
    timeline.emulate_media(color_scheme="dark")
    wait_for(True)
    timeline.get_by_role("button", name="Light or dark").click()
    wait_for(False)


def test_130000_actions_are_an_image_until_one_zooms_in(opened):
    estimate = pipesim.estimate(unit_costs(64, 1024))
    page = opened(estimate)
    wait_for_status(page, "131,072 actions in view")
    assert page.locator(".timeline .imagelayer image").count() == 1
    hovering_shows(page, estimate.step_time_s / 2, 32, "stage 32")
    drag(page, 1000, 1040)
    page.locator(".timeline .imagelayer image").wait_for(state="detached")
    assert 1000 < page.locator(".timeline .bars .point").count() < 2500
    stages = section(page, "Stages")
    assert stages.locator(".ytick").all_text_contents() == [str(n) for n in range(0, 64, 4)]
    stages.get_by_role("button", name="Show all 64 rows").click()
    assert stages.locator("tbody tr:visible").count() == 64


def test_every_overflow_is_named_and_its_moment_marked(opened):
    keys = {"parallel__pipeline": 4, "batch__batches_per_step": 8}
    peaks = [each.peak_memory_bytes for each in pipesim.estimate(tiny_lm(**keys)).devices]
    capacity = sorted(peaks)[1]
    estimate = pipesim.estimate(with_memory(capacity, **keys))
    over = [rank for rank, peak in enumerate(peaks) if peak > capacity]
    page = opened(estimate)
    memory = section(page, "Memory")
    assert len(over) == 2 and texts(memory, "tr.bad td:first-child") == [str(n) for n in over]
    marks = "(plot) => plot.data.find((trace) => trace.name === 'out of memory')"
    on_timeline = page.locator(".timeline").evaluate(marks)
    assert on_timeline["y"] == over == memory.locator(".plot").last.evaluate(marks)["x"]
    for rank, moment in zip(over, on_timeline["x"], strict=True):
        memory.locator("select").select_option(f"device {rank} (overflows)")
        assert memory.locator(".plot").first.evaluate(marks)["x"] == [moment]
    share = on_timeline["x"][over.index(estimate.overflow.device)] / page.evaluate(
        f"{PLOT}.layout.xaxis.range[1]"
    )
    assert share == pytest.approx(estimate.overflow.time_s / estimate.step_time_s)


def test_names_stay_text(opened, hostile_scenario, hostile_name):
    run = pipesim.run(hostile_scenario)
    page = opened(
        run,
        pipesim.sweep(hostile_scenario, {"name": [hostile_name], "batch.batches_per_step": [2, 4]}),
    )
    shown = hostile_name.replace("\x1b", r"\x1b")
    assert page.locator("h1").first.text_content() == f"{shown} (1)"
    assert {f"tie: w{shown} (copies)", f"name={shown}"} <= set(texts(page, ".legend span"))
    assert "<b>b</b>" in texts(page, ".annotation-text")
    assert page.locator("img, td b").count() == 0


def test_each_plan_shows_its_split_and_copies_a_scenario_that_runs(opened, tmp_path):
    plans = pipesim.plan(tiny_lm(batch={"global_size": 8, "seq": 6}, hardware__count=2), top=2)
    page = opened(plans)
    assert page.locator("figure").first.locator(".scatterlayer .point").count() == 3
    in_order = [plans.plans[0], plans.baseline, plans.plans[1]]
    for card, plan in zip(page.locator(".card").all(), in_order, strict=True):
        assert texts(card, ".split span") == [str(blocks) for blocks in plan.split]
        card.get_by_role("button", name="Copy scenario").click()
        card.get_by_role("button", name="Copied").wait_for()
        (path := tmp_path / "plan.yaml").write_text(page.evaluate("navigator.clipboard.readText()"))
        assert pipesim.estimate(path).step_time_s == plan.step_time_s
    assert boxes(page, ".split")[0]["bottom"] < 800


def test_a_sweep_chooses_its_axes_sorts_and_marks_what_overflows(opened):
    capacity = pipesim.estimate(tiny_lm(batch__seq=16)).peak_memory_bytes
    grid = {"batch.seq": [4, 16, 128], "pipeline.schedule": ["1f1b", "nonsense"]}
    sweep = pipesim.sweep(with_memory(capacity), grid)
    page = opened(sweep)
    assert page.locator(".tile small").first.text_content().startswith("batch.seq=16,")
    assert (
        [row for row in texts(page, "tr.bad") if "1f1b" in row and "nonsense" not in row]
        == texts(page, "tr:has-text('DOES NOT FIT')")
        != []
    )

    page.get_by_label("Show").select_option("bubble")
    assert (texts(page, ".xtitle"), texts(page, ".ytitle")) == (["batch.seq"], ["bubble (%)"])
    bubbles = [100 * row.bubble_fraction for row in sweep.rows if not row.error]
    assert page.locator(".plot").evaluate("(plot) => plot.data[0].y") == pytest.approx(
        bubbles, 1e-5
    )
    page.get_by_label("across").select_option("pipeline.schedule")
    assert texts(page, ".xtitle") == ["pipeline.schedule"]
    assert texts(page, ".legend span") == ["batch.seq=4", "batch.seq=16", "batch.seq=128"]

    for order in (["4", "16", "128"], ["128", "16", "4"]):
        page.get_by_role("button", name="peak memory").click()
        assert texts(page, "td:first-child")[:3] == order
    page.locator("th button").first.click()
    assert texts(page, "td:first-child") == ["4", "4", "16", "16", "128", "128"]


def test_a_real_run_is_coloured_by_layer_and_rank(opened):
    page = opened(compared("case06"))
    assert texts(page, ".ytick")[1:] == ["wpe", "h.0", "h.1", "ln_f"]
    cells, *_, outline = page.locator(".plot").evaluate("(plot) => plot.data")
    assert cells["z"] == [[4, 4], [0, None], [0, None], [None, 0], [None, 0]]
    assert outline["name"] == "first divergence" and max(outline["y"]) == 0.5
    page.get_by_label("Show").select_option("weights")
    assert page.locator(".plot").evaluate("(plot) => plot.data[0].z[0]") == [0, 0]


def test_a_page_without_charts_needs_no_plotly(opened):
    page = opened(pipesim.verify(tiny_lm()))
    assert texts(page, ".tile strong") == ["PASS"]
    assert page.evaluate("typeof Plotly") == "undefined"


def test_on_a_phone_nothing_covers_anything(phone):
    parts = ".plot, .legend, .tools, figcaption, label"
    for figure in phone.locator("figure").all():
        for selector in (parts, ".annotation .bg", ".xtick text"):
            assert not any(overlap(*pair) for pair in combinations(boxes(figure, selector), 2))
    assert all(int(tick) >= 0 for tick in texts(section(phone, "Stages and ties"), ".ytick"))
    assert min(area["width"] for area in boxes(phone, ".nsewdrag")) > 130
    assert phone.locator(".modebar-btn, svg .legend").count() == 0


def test_on_a_phone_every_cell_is_in_view(phone):
    assert phone.evaluate("document.documentElement.scrollWidth") == 390
    assert max(cell["right"] for cell in boxes(phone, "td")) < 390
    assert phone.locator("td", has_text="DIFFERS").first.is_visible()


def test_a_swipe_scrolls_and_a_tap_follows(phone):
    plot = phone.locator("#part-2 .timeline")
    plot.evaluate("(plot) => plot.scrollIntoView({ block: 'center' })")
    top, times = phone.evaluate("scrollY"), plot.evaluate("(plot) => plot.layout.xaxis.range")
    (area,) = boxes(plot, ".nsewdrag")
    touch = phone.context.new_cdp_session(phone)
    for step, kind in enumerate(["touchStart", *["touchMove"] * 6, "touchEnd"]):
        finger = {"x": area["left"] + 100 + 6 * step, "y": area["bottom"] - 10 - 15 * step}
        points = [] if kind == "touchEnd" else [finger]
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    phone.wait_for_function(f"() => scrollY > {top} + 30")
    assert plot.evaluate("(plot) => plot.layout.xaxis.range") == times

    phone.wait_for_timeout(2 * AFTER_A_CLICK_MS)  # for the page to come to rest
    plot.evaluate("(plot) => plot.scrollIntoView({ block: 'center' })")
    first = boxes(plot, ".bars path")[0]
    phone.touchscreen.tap(first["x"] + first["width"] / 2, first["y"] + first["height"] / 2)
    phone.wait_for_function("() => document.querySelector('#part-2 input').value === '0'")
