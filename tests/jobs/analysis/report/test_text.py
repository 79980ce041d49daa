from jobs.analysis.report.text import format_table


def test_columns_are_aligned_by_display_width():
    text = format_table([["点击", 7, "a"], ["x", "1,000", ""]], "<><", ["Name", "Rows", "Note"])
    assert text.splitlines() == ["Name   Rows  Note", "点击      7  a", "x     1,000"]


def test_cells_are_not_parsed_as_markup_or_wrapped():
    values = ["[bold]a[/bold]", "[/b]", ":smile:", "007", "  indented", "word " * 100 + "end"]
    assert format_table([[value] for value in values], "<").splitlines() == values


def test_table_without_rows_is_empty():
    assert format_table([], "<>") == ""
