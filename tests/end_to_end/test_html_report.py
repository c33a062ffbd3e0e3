import html
import json
import re

import pytest
import tensorflow as tf

from support.browser import CHROMIUM, browse
from support.graphs import dense, graph_of, normal
from support.hazards import overflows_in_the_middle
from support.saved import convert

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium")


def page_of(folder, graph, **options):
    (folder / "in").mkdir()
    (folder / "in" / "graph.pb").write_bytes(graph.SerializeToString())
    return convert(folder / "in" / "graph.pb", on_virtual_gpu=False, **options)[0] / "mprewrite-report.html"


def evaluate(page, script):
    """Run a function body after the page's own script, and return its result."""
    probe = f"<script>document.title = JSON.stringify((() => {{{script}}})())</script></body>"
    tested = page.with_name("tested.html")
    tested.write_text(page.read_text().replace("</body>", probe))
    return json.loads(html.unescape(re.search(r"<title>(.*?)</title>", browse(tested, "--dump-dom"))[1]))


def test_verdict_plot_and_search(tmp_path):
    page = page_of(tmp_path, graph_of(overflows_in_the_middle, x=normal(4, 8)), verify=True, skip=["rescale"])
    assert not re.search(r"""(src|href)=["']""", page.read_text())
    script = """
        $("#search").value = "matmul reaches"; $("#search").oninput();
        const texts = (selector) => [...document.querySelectorAll(selector)].map((element) => element.textContent);
        return [document.body.firstElementChild.textContent, texts("circle.single"), texts("#kept td:first-child")];
    """
    verdict, single, kept = evaluate(page, script)
    assert verdict.startswith("Probed") and kept == ["m7", "m8"] == [
        text.split()[0] for text in single if text[0] == "m"
    ]


def test_a_tuned_run_shows_its_forms_from_the_fastest(tmp_path):
    x = normal(4, 8)
    page = page_of(tmp_path, graph_of(dense, x=x), verify=True, tune=True, samples=x)
    script = """
        const rows = [...document.querySelectorAll("#candidates tr")].slice(1);
        return rows.map((row) => [...row.cells].map((cell) => cell.textContent));
    """
    rows = evaluate(page, script)
    forms = json.loads(page.with_suffix(".json").read_text())["candidates"]
    assert [float(row[0]) for row in rows] == sorted(form["milliseconds"] for form in forms)
    assert [row[4] for row in rows if "written" in row[3]] == [" ".join(f["flags"]) for f in forms if f["chosen"]]


@pytest.mark.slow
def test_what_stayed_float32_has_a_line_for_each_reason_and_unfolds(tmp_path):
    def build(x):
        for i in range(30):
            x = tf.math.digamma(dense(x, name=f"m{i}"))
        return x

    page = page_of(tmp_path, graph_of(build, x=normal(4, 8)), keep_float32=["m3"])
    script = """
        const texts = (selector) => [...document.querySelectorAll(selector)].map((element) => element.textContent);
        const folded = texts("#kept tr").length;
        document.querySelectorAll("#kept details").forEach((group) => group.ontoggle());
        return [folded, texts("#kept summary"), texts("#kept td:nth-child(2)"), texts("#kept p")];
    """
    folded, headings, ops, counts = evaluate(page, script)
    assert folded == 0 and [text.partition(":")[0] for text in headings] == [
        "m3 (3% of the work)",
        "30 ops, such as Digamma",
    ]
    assert ops == ["MatMul", *["Digamma"] * 30] and counts == ["1 of 1 row ", "30 of 30 rows "]


@pytest.mark.slow
def test_names_are_text(tmp_path):
    name = "</script><img src=x onerror=alert(1)>"
    graph = graph_of(lambda x: tf.exp(dense(x), name="odd"), x=normal(4, 8))
    graph.node[-2].name = graph.node[-1].input[0] = name
    script = 'return [document.querySelectorAll("img").length, $("#kept").textContent]'
    images, text = evaluate(page_of(tmp_path, graph), script)
    assert images == 0 and name in text


@pytest.mark.slow
def test_ten_thousand_nodes_stay_a_small_page_that_unfolds(tmp_path):
    def build(x):
        for i in range(2500):
            with tf.name_scope(f"block{i // 5}"):
                x = tf.nn.softmax(tf.nn.relu(dense(x)))
        return x

    script = """
        const count = () => document.querySelectorAll("*").length, sizes = [count()];
        while ($(".scope")) { $(".scope").onclick(); sizes.push(count()); }
        return [sizes, $("#graph").textContent];
    """
    sizes, innermost = evaluate(page_of(tmp_path, graph_of(build, x=normal(4, 8))), script)
    assert len(sizes) > 2 and max(sizes) < 2500 and "MatMul" in innermost
