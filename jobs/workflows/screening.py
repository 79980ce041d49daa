"""The workflow of `screen`."""

from jobs.analysis.report.notebook import embed_report
from jobs.analysis.screening.report import build_screening_page
from jobs.analysis.screening.screener import Screening, screen_table
from jobs.storage.store import Store
from jobs.workflows.features import load_or_build_features
from schemas.errors import UserError
from schemas.spec import Spec


class ScreeningResult(Screening):
    report: str  # The HTML file's location.

    def _repr_html_(self) -> str:
        return embed_report(self.report)


def run_screening(spec: Spec, store: Store, data: str | None, max_rows: int) -> ScreeningResult:
    """Screen a sample of at most `max_rows` rows, and write the report. With `data`, build the features first."""
    if not 100 <= max_rows <= 5_000_000:
        raise UserError(f"--rows is {max_rows}. It must be between 100 and 5,000,000.")
    screening = screen_table(spec, store, load_or_build_features(spec, store, data), max_rows)
    report_path = f"{store.get_reports_directory(spec.name)}/screen-{spec.definition_hash}/report.html"
    build_screening_page(spec.name, screening).write_html(report_path)
    return ScreeningResult(**dict(screening), report=report_path)
