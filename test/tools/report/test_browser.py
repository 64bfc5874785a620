"""The page of `stridewise report`, in Chromium."""

import re
import shutil

import numpy as np
import pytest

import stridewise as sw
from helpers.onnx_models import parse_model

playwright = pytest.importorskip("playwright.sync_api", reason="the browser tests need playwright")
expect = playwright.expect
expect.set_options(timeout=30_000)

VIEWS = ("overview", "before", "after", "nodes", "copies", "memory", "kernels")
ODD_NAMES = {"project": '</script><b>"x"', "flatten": "<!--<script> $data &amp; 層 שכבה 🙂"}

# The parts of `join` lie in its buffer, so `conv_1` reads a strided one. The two `again`s share a kernel.
CONVOLUTIONS = """(float[1, 8, 16, 16] x, int64[3] rows) => (float[1, 256, 16, 16] y, float[3, 64] taken) {
    [conv_10] a = Conv(x, to_8)
    [conv_1] b = Conv(a, to_24)
    [join] c = Concat<axis = 1>(a, b)
    [mix] d = Conv(c, to_64)
    [again_0] e = Conv(d, square)
    [again_1] f = Conv(e, square)
    [narrow] g = Conv(f, to_48)
    [widen] y = Conv(g, to_256)
    [look_up] taken = Gather(table, rows)
}"""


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


@pytest.fixture(scope="module")
def convolutions(write_report):
    filters = {"to_8": 8, "to_24": 8, "to_64": 32, "to_48": 64, "to_256": 48}
    shapes = {name: (int(name[3:]), channels, 1, 1) for name, channels in filters.items()}
    shapes |= {"square": (64, 64, 1, 1), "table": (1000, 64)}
    random = np.random.default_rng(0)
    weights = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    return write_report(parse_model(CONVOLUTIONS, initializers=weights))[0]


@pytest.fixture
def visit(browser):
    """Opens a page, which must then load nothing else and complain of nothing."""
    page, faults = browser.new_page(offline=True, viewport={"width": 1400, "height": 800}), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: faults.append(message.text))
    page.on("request", lambda request: request.is_navigation_request() or faults.append(request.url))

    def go(path, address=""):
        page.goto(f"{path.as_uri()}#{address}")
        expect_view(page, re.match(r"\w+", address)[0])
        return page

    yield go
    page.close()
    assert not faults


def expect_view(page, name):
    expect(page.locator("nav [aria-current=page]")).to_have_attribute("href", f"#{name}")


def fact(page, name):
    return page.locator(f"aside dt:text-is('{name}') + dd")


def column(page, title):
    titles = page.locator(".head .cell").all_text_contents()
    return page.locator(f".rows .cell:nth-child({titles.index(title) + 1})").all_text_contents()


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


def test_escape_ends_a_search_in_every_view(visit, convolutions):
    page = visit(convolutions, "nodes")
    for keys in (["Escape"], ["Enter", "Escape"]):
        page.get_by_label("Search").fill("again")
        expect(page.locator(".rows .row")).to_have_count(2)
        for key in keys:
            page.keyboard.press(key)
        expect(page.get_by_label("Search")).to_have_value("")
        expect(page.locator(".rows .row")).to_have_count(9)
        expect(page.locator("nav .count")).to_have_text([""] * 6)
        expect(page.get_by_role("listbox")).to_be_focused()


def test_escape_leaves_the_details_with_their_filter_and_the_search(visit, convolutions):
    page = visit(convolutions, "kernels?search=again")
    page.get_by_label("Filter the assembly").fill("s_endpgm")
    page.keyboard.press("Escape")
    expect(page.get_by_role("listbox")).to_be_focused()
    expect(page.get_by_label("Filter the assembly")).to_have_value("s_endpgm")
    expect(page.get_by_label("Search")).to_have_value("again")


def test_a_kernel_counts_the_bytes_that_it_touches(visit, convolutions):
    page = visit(convolutions, "kernels")
    # 8 of a buffer's 32 channels and 24 filters; 3 of a table's rows and their indices.
    for node, reads, writes in (("conv_1", "8.75 KiB", "24 KiB"), ("look_up", "792 B", "768 B")):
        page.get_by_label("Search").fill(node)
        expect(fact(page, "Reads")).to_have_text(reads)
        expect(fact(page, "Writes")).to_have_text(writes)
    page = visit(convolutions, "after?search=conv_1")
    expect(page.locator("aside .card").first).to_contain_text("8 KiB from")
    expect(page.locator("aside .card").last).to_contain_text("24 KiB at")


def test_sorting_shows_the_top_and_the_figure_that_it_sorts_by(visit, convolutions):
    page = visit(convolutions, "kernels")
    page.set_viewport_size({"width": 1400, "height": 260})
    page.get_by_label("Sort by").select_option("Total FLOPs")
    expect(page.locator(".row[aria-selected=true]")).to_have_attribute("aria-posinset", "1")
    assert page.get_by_role("listbox").evaluate("x => x.scrollTop == 0 && x.scrollHeight > x.clientHeight")
    assert column(page, "Total FLOPs")[:3] == ["6.29 M", "4.19 M", "1.57 M"]
    page.locator(".head").get_by_text("FLOPs", exact=True).click()
    expect(page.get_by_label("Sort by")).to_have_value("FLOPs")
    assert column(page, "FLOPs")[:3] == ["6.29 M", "2.1 M", "1.57 M"]


@pytest.mark.parametrize("view", ["nodes", "before", "after", "kernels"])
def test_an_exact_name_is_selected_before_a_longer_one(visit, convolutions, view):
    page = visit(convolutions, view)
    page.get_by_label("Search").press_sequentially("conv_1")
    expect(page.locator("aside")).to_contain_text("conv_1")
    expect(page.locator("aside")).not_to_contain_text("conv_10")


def test_a_shape_is_found_however_it_is_written(visit, convolutions):
    page = visit(convolutions, "nodes")
    for shape in ("1x256x16x16", "1×256×16×16", "[1, 256, 16, 16]", "(1,256,16,16)"):
        page.get_by_label("Search").fill(shape)
        assert column(page, "Node") == ["widen"]
        expect(page.locator("nav a[href='#kernels'] .count")).to_have_text("1")


def test_a_search_from_the_overview_opens_a_view_that_has_a_match(visit, convolutions):
    page = visit(convolutions, "overview")
    # The nodes have its first letters.
    page.get_by_label("Search").press_sequentially("taken")
    expect_view(page, "before")
    expect(page.locator("aside h2")).to_contain_text("output")
    page.locator("nav a[href='#memory']").click()
    page.locator(".nothing").get_by_role("link", name="Graph after").click()
    expect(page.locator(".rows .row")).to_have_count(1)


def test_kernels_of_the_same_ops_have_labels_of_their_own(visit, convolutions):
    labels = column(visit(convolutions, "kernels"), "Kernel")
    assert len(set(labels)) == len(labels) > 6
    assert any(re.fullmatch(r"#\d conv 1×1, 48 → 256×16×16", label) for label in labels)
    busiest = visit(convolutions, "overview").locator("td:has(a[href^='#kernels'])").all_text_contents()
    assert len(set(busiest)) > 5 and set(busiest) <= set(labels)


def test_a_buffer_is_read_by_launches_and_not_by_views(visit, convolutions):
    page = visit(convolutions, "memory?search=conv_10")
    readers = page.locator("section:has(h3:text-is('Read by')) li")
    expect(readers).to_have_text([re.compile(r"#\d conv conv_1$"), re.compile(r"#\d conv mix$")])


def test_back_and_reloading_restore_the_search(visit, convolutions):
    page = visit(convolutions, "overview")
    search = page.get_by_label("Search")
    search.fill("again")
    page.locator(".rows .row").last.click()
    page.locator("aside a[href^='#after']").click()
    expect(search).to_have_value("again")
    page.locator("section:has(h3:text-is('Used by')) a").click()
    expect(search).to_have_value("")
    page.go_back()
    expect(search).to_have_value("again")
    for move in (page.go_back, page.reload):
        move()
        expect(page.locator("aside h2")).to_have_text("again_1")
        expect(search).to_have_value("again")
        expect(page.locator(".rows .row")).to_have_count(2)
    page.go_back()
    expect_view(page, "overview")
    expect(search).to_have_value("")


@pytest.mark.parametrize("width", [400, 800])
def test_a_narrow_window_shows_the_row_and_its_details(visit, convolutions, width):
    for view in VIEWS[1:]:
        page = visit(convolutions, view)
        page.set_viewport_size({"width": width, "height": 720})
        page.keyboard.press("End")
        for part in ("nav", "aside", "aside h2", ".row[aria-selected=true]"):
            expect(page.locator(part)).to_be_in_viewport(ratio=0.9)
        assert page.locator("aside").bounding_box()["height"] > 180
        page.wait_for_function("() => (x => x.scrollWidth <= x.clientWidth)(document.querySelector('.list'))")
