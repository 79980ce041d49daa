"""Presents a feature screening as text and HTML."""

from jobs.analysis.report.page import (
    UNDEFINED,
    ReportPage,
    ReportSection,
    ReportTable,
    Tile,
    format_number,
    make_bar_cells,
)
from jobs.analysis.screening.screener import ScreenedColumn, Screening

_MAX_CTR_TABLES = 24
_OVERVIEW_NOTE = (
    "Univariate AUC is out-of-fold. An L1 weight of 0 means that a column adds nothing to the others in a linear "
    "model. Collisions: the fraction of id occurrences that are out of vocabulary in this sample, or share a hash "
    "bucket. Drift: the largest total variation distance between one day, the drift day, and all other days."
)


def format_screening(screening: Screening) -> str:
    warnings = _format_leak_warnings(screening) or ["No feature looks like a leak."]
    return "\n".join([_describe_sample(screening), "", _build_overview_table(screening).to_text(), "", *warnings])


def build_screening_page(spec_name: str, screening: Screening) -> ReportPage:
    columns = screening.columns
    leaks_first = sorted(columns, key=lambda column: not column.leak)
    ctr_tables = [_build_ctr_table(column) for column in leaks_first[:_MAX_CTR_TABLES]]
    return ReportPage(
        title=f"Features of {spec_name}",
        subtitle=f"{_describe_sample(screening)} No test row was used.",
        tiles=[
            Tile("Columns", f"{len(columns):,}", f"of {len({column.feature for column in columns})} features"),
            Tile("Selected by L1", f"{sum(bool(column.l1_weight) for column in columns):,}", "have a nonzero weight"),
            Tile("Likely leaks", f"{len(screening.leaks)}", ", ".join(screening.leaks) or "none detected"),
            Tile("CTR", f"{screening.clicks / screening.rows:.2%}", f"{screening.clicks:,} clicks in the sample"),
        ],
        sections=[
            ReportSection("Columns", [_build_overview_table(screening)]),
            ReportSection("CTR by value", ctr_tables, f"For the {len(ctr_tables)} most predictive columns."),
        ],
        warnings=_format_leak_warnings(screening),
    )


def _build_overview_table(screening: Screening) -> ReportTable:
    columns = screening.columns
    return ReportTable(
        {
            "Column": [column.name + (" (leak?)" if column.leak else "") for column in columns],
            "Kind": [column.kind for column in columns],
            "Univariate AUC": make_bar_cells([column.auc for column in columns], ".3f", origin=0.5),
            "L1 weight": make_bar_cells([column.l1_weight for column in columns], ".3f"),
            "Coverage": [f"{column.coverage:.1%}" for column in columns],
            "Distinct": [f"{column.distinct:,}" for column in columns],
            "Collisions": [f"{column.collisions.share:.1%}" if column.collisions else UNDEFINED for column in columns],
            "Chi-square": [f"{column.chi_square:,.0f}" for column in columns],
            "p-value": [_format_p_value(column.p_value) for column in columns],
            "Drift": [format_number(column.drift, ".2f") for column in columns],
            "Drift day": [column.drift_day or UNDEFINED for column in columns],
        },
        note=_OVERVIEW_NOTE,
        text_column_count=2,
    )


def _build_ctr_table(column: ScreenedColumn) -> ReportTable:
    levels = column.ctr_by_value
    return ReportTable(
        {
            "Value": [level.value for level in levels],
            "Rows": [f"{level.rows:,}" for level in levels],
            "CTR": make_bar_cells([level.ctr for level in levels], ".2%"),
        },
        column.name,
    )


def _format_p_value(value: float | None) -> str:
    return "<0.001" if value is not None and value < 0.001 else format_number(value, ".3f")


def _describe_sample(screening: Screening) -> str:
    return f"Screened on {screening.rows:,} of the {screening.sampled_from:,} training and validation rows."


def _format_leak_warnings(screening: Screening) -> list[str]:
    return [
        f"'{column.name}' looks like a leak: {column.leak}. "
        f"Unless it is known before the impression, remove '{column.feature}'."
        for column in screening.columns
        if column.leak
    ]
