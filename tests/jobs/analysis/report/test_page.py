from html.parser import HTMLParser

from ctr_models.metrics.intervals import ConfidenceInterval
from jobs.analysis.report.charts import plot_intervals, plot_lines
from jobs.analysis.report.page import CodeBlock, MarkedCell, ReportPage, ReportSection, ReportTable, make_bar_cells

SPECIAL_TEXT = '"><script>$\\frac{ 点 & {{7*7}}$'


class PageParser(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts, self.links = set(), [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.texts.append(data)


def test_text_is_escaped_and_the_page_has_no_external_links(tmp_path):
    cards = [
        CodeBlock("Spec", SPECIAL_TEXT),
        ReportTable({"marked": [MarkedCell(SPECIAL_TEXT, "worse")]}),
        ReportTable({SPECIAL_TEXT: [SPECIAL_TEXT], "bar": make_bar_cells([1.0])}, SPECIAL_TEXT, SPECIAL_TEXT),
        plot_lines(
            SPECIAL_TEXT,
            {SPECIAL_TEXT: [(0, 1), (1, None)], "_other": []},
            SPECIAL_TEXT,
            SPECIAL_TEXT,
            x_tick_labels=[SPECIAL_TEXT],
        ),
        plot_intervals(
            SPECIAL_TEXT,
            {SPECIAL_TEXT: ConfidenceInterval(value=1, low=0, high=2), "no bounds": ConfidenceInterval(value=1)},
            SPECIAL_TEXT,
            compare_to_zero=True,
        ),
    ]
    ReportPage(
        SPECIAL_TEXT,
        SPECIAL_TEXT,
        [(SPECIAL_TEXT, SPECIAL_TEXT, SPECIAL_TEXT)],
        [ReportSection(SPECIAL_TEXT, cards, SPECIAL_TEXT)],
        [SPECIAL_TEXT],
    ).write_html(f"{tmp_path}/report.html")
    page = PageParser((tmp_path / "report.html").read_text("utf-8"))
    assert "script" not in page.tags
    assert page.texts.count(SPECIAL_TEXT) == 8 + 2 + 4 + 5 + 3
    assert "_other" in page.texts
    assert all(link.startswith("#") for link in page.links)


def test_text_table_is_aligned_and_has_no_control_characters():
    table = ReportTable({"Name": ["a\x1b\nb", "longer"], "AUC": make_bar_cells([0.75, None], ".2f")})
    assert table.to_text().splitlines() == ["Name     AUC", "a  b    0.75", "longer     -"]
