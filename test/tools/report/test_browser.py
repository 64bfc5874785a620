"""The page of `stridewise report`, in Chromium."""

import shutil

import pytest

import stridewise as sw

playwright = pytest.importorskip("playwright.sync_api", reason="the browser tests need playwright")
expect = playwright.expect
expect.set_options(timeout=30_000)

VIEWS = ("overview", "before", "after", "nodes", "copies", "memory", "kernels")
ODD_NAMES = {"project": '</script><b>"x"', "flatten": "<!--<script> $data &amp; 層 שכבה 🙂"}


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not path:
        pytest.skip("the browser tests need Chromium or Chrome on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture(scope="module")
def report(layers, write_report):
    model = layers()
    for node in model.graph.node:
        node.name = ODD_NAMES.get(node.name, node.name)
    return write_report(model)[0]


@pytest.fixture
def visit(browser):
    """Opens a page, which must then load nothing else and complain of nothing."""
    page, faults = browser.new_page(offline=True, viewport={"width": 1400, "height": 800}), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: faults.append(message.text))
    page.on("request", lambda request: request.is_navigation_request() or faults.append(request.url))

    def go(path, address=""):
        page.goto(f"{path.as_uri()}#{address}")
        expect(page.locator("nav [aria-current=page]")).to_have_attribute("href", f"#{address.split('/')[0]}")
        return page

    yield go
    page.close()
    assert not faults


def test_every_row_of_every_view_opens(visit, report):
    for view in VIEWS[1:]:
        page = visit(report, view)
        rows = page.get_by_role("listbox").get_by_role("option").count()
        page.keyboard.press("Home")
        for _ in range(rows - 1):
            page.keyboard.press("ArrowDown")
        expect(page.locator(".row[aria-selected=true]")).to_have_attribute("aria-posinset", str(rows))
        expect(page.locator("aside h2")).not_to_be_empty()
        # A short kernel's assembly shows its metadata too.
        words = page.inner_text("main").replace(".uses_dynamic_stack: false", "").split()
        assert not {"undefined", "NaN", "null", "false"} & set(words)


def test_names_stay_text(visit, report):
    page = visit(report, "nodes")
    for name in ODD_NAMES.values():
        page.get_by_label("Search").fill(name)
        expect(page.locator(".rows .row")).to_have_count(1)
        assert page.text_content("aside h2") == name
        assert page.locator("aside h2 bdi *").count() == 0
    assert page.locator("script").count() == 2


def test_links_lead_from_a_node_to_its_buffer_and_assembly(visit, report):
    page = visit(report, "overview")
    page.keyboard.press("/")
    page.keyboard.type("variance")
    expect(page.locator("aside")).to_contain_text("raise-layernorm merged it")
    page.locator("aside a", has_text="#").first.click()
    expect(page.locator("aside h2")).to_contain_text("layernorm")
    page.locator("aside a", has_text="arena +").click()
    expect(page.locator("aside h2")).to_have_text("Buffer of 512 B")
    expect(page.locator(".plot rect.current")).to_be_visible()
    page.go_back()
    page.locator("aside a[href^='#kernels']").click()
    expect(page.locator(".launches li li")).to_have_count(7)
    page.get_by_label("Filter the assembly").fill("s_endpgm")
    expect(page.locator(".assembly .block div").first).to_have_text("s_endpgm")


def test_a_link_reveals_what_a_search_or_filter_hid(visit, report):
    page = visit(report, "before")
    page.get_by_label("Search").fill("again matmul")
    page.locator("aside .card a").last.click()
    expect(page.get_by_label("Search")).to_have_value("")
    expect(page.locator("aside h2")).to_contain_text("constant")
    expect(page.locator(".row[aria-selected=true]")).to_be_in_viewport()


def test_keys_reach_the_views_and_the_details(visit, report):
    page = visit(report, "overview")
    page.keyboard.press("5")
    expect(page.get_by_role("listbox", name="Copies")).to_be_focused()
    expect(page.locator("aside")).to_contain_text("an output needs strides")
    for key in ("Enter", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("aside h2")).to_have_text("flatten_input")


def test_the_theme_follows_the_system_and_the_button(visit, report):
    page = visit(report, "overview")
    expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).not_to_have_css("background-color", "rgb(255, 255, 255)")
    page.get_by_role("button", name="Light").click()
    expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")


def test_a_long_graph_without_launches_draws_only_what_is_in_sight(visit, write_report):
    g = sw.Graph()
    x = g.input("x", (2, 3))
    for _ in range(400):
        x = g.transpose(x)
    g.output("y", x)
    path, _ = write_report(g)
    for view in ("nodes", "copies", "memory", "kernels"):
        expect(visit(path, view).locator(".nothing")).to_be_visible()
    page = visit(path, "before")
    page.keyboard.press("End")
    expect(page.locator(".row[aria-selected=true]")).to_be_in_viewport()
    expect(page.locator("aside h2")).to_contain_text("output")
    assert page.locator(".rows .row").count() < 60


def test_a_ranged_program_shows_its_ranges_expressions_and_variants(visit, write_report):
    g = sw.Graph()
    x = g.input("x", (sw.Dim("rows", 1, 4096), sw.Dim("length", 1, 4096)))
    g.output("y", g.softmax(x[:, 1:] + 1))
    path, data = write_report(g)
    overview = visit(path, "overview").locator("main")
    expect(overview).to_contain_text("1..4096,usual=64")
    expect(overview).to_contain_text("f32[rows×(length - 1)]")
    assert len(data["kernels"]) > 1
    for number in range(len(data["kernels"])):
        details = visit(path, f"kernels/{number}").locator("aside")
        for kernel in data["kernels"]:
            expect(details).to_contain_text(f"{kernel['name']} {kernel['serves']}")
