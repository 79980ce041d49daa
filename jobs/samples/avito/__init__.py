"""Files in the format of Avito Context Ad Clicks (Kaggle, 2015).

A user's clicks depend only on that user's history. The log is therefore generated one block of users at a time, over
all days, and only the ads and one block are in memory.
"""

import os

import numpy as np

from ctr_models.common.files import normalize_location
from ctr_models.common.progress import report_progress
from jobs.samples.avito import catalog, logs
from jobs.samples.avito.catalog import Ads
from jobs.samples.avito.click_model import ClickSimulation, draw_os_category_effects
from jobs.samples.avito.pages import ROWS_PER_USER, SECONDS_PER_DAY, Pages, Users
from jobs.samples.generation import LogitHistogram, SampleSummary, fit_intercept, get_block_sizes, validate_settings
from jobs.samples.strings import ColumnValues
from jobs.samples.writer import SampleWriter, open_sample_writer

BLOCK_ROWS = 500_000
_TABLES = (
    *("trainSearchStream", "testSearchStream", "SearchInfo", "VisitsStream", "PhoneRequestsStream"),
    *("AdsInfo", "UserInfo", "Category", "Location"),
)


def write_avito(
    folder: str | os.PathLike[str], rows: int, seed: int = 0, ctr: float = 0.1, days: int = 26, daily: bool = False
) -> SampleSummary:
    """Write the nine tables to the directory `folder`, with `rows` rows in trainSearchStream, nearly half labelled.

    The test stream covers the day after the last of `days`. With `daily`, the dated tables have one file per day.
    """
    validate_settings(rows, seed, ctr, days)
    location, rng = normalize_location(folder), np.random.default_rng(seed)
    block_sizes = get_block_sizes(rows, BLOCK_ROWS)
    user_ids = np.array_split(rng.permutation(max(3 * len(block_sizes), rows // ROWS_PER_USER)) + 1, len(block_sizes))
    with (
        open_sample_writer(location, "avito", [f"{table}*.tsv*" for table in _TABLES], header=True) as writer,
        report_progress(f"Generating {rows:,} Avito rows", rows) as advance,
    ):
        generator = _AvitoGenerator(writer, rng, Ads(rng, rows), ctr, days, daily)
        generator.write_catalog()
        for block_size, ids in zip(block_sizes, user_ids, strict=True):
            generator.write_block(Users(rng, ids), block_size)
            advance(block_size)
    return generator.histogram.summarize(location, rows)


class _AvitoGenerator:
    def __init__(
        self, writer: SampleWriter, rng: np.random.Generator, ads: Ads, ctr: float, days: int, daily: bool
    ) -> None:
        self.writer, self.rng, self.ads = writer, rng, ads
        self.ctr, self.days, self.daily = ctr, days, daily
        self.os_category_effects = draw_os_category_effects(rng)
        self.histogram = LogitHistogram()
        self.intercept: float | None = None
        self.search_count = 0
        self.test_row_count = 0

    def write_catalog(self) -> None:
        self.writer.append_rows("Category.tsv", catalog.make_category_columns())
        self.writer.append_rows("Location.tsv", catalog.make_location_columns())
        indices_by_id = np.argsort(self.ads.ids)
        for ad_indices in np.array_split(indices_by_id, 1 + len(indices_by_id) // 200_000):
            self.writer.append_rows("AdsInfo.tsv", catalog.draw_ad_columns(self.rng, self.ads, ad_indices))

    def write_block(self, users: Users, row_count: int) -> None:
        pages = Pages(self.rng, users, self.ads, row_count, self.days)
        search_ids = self.search_count + 1 + np.arange(len(pages.user))
        self.search_count += len(search_ids)
        self.writer.append_rows("UserInfo.tsv", logs.draw_user_columns(self.rng, users))
        search_table = logs.draw_search_columns(self.rng, pages, users, search_ids)
        self._append_by_day("SearchInfo", search_table, pages.seconds, self.days + 1)
        self._write_streams(pages, search_ids, self._simulate_clicks(pages, users))
        self._write_visits(users, len(search_ids))

    def _simulate_clicks(self, pages: Pages, users: Users) -> np.ndarray:
        simulation = ClickSimulation(self.rng, pages, users, self.ads, self.os_category_effects)
        if self.intercept is None:
            self.intercept = fit_intercept(simulation.compute_logits, self.ctr)
        logits = simulation.compute_logits(self.intercept)
        labels = logits > simulation.threshold
        self.histogram.add_batch(logits, labels)
        is_clicked = np.zeros_like(pages.is_shown)
        is_clicked[simulation.page, simulation.slot] = labels
        return is_clicked

    def _write_streams(self, pages: Pages, search_ids: np.ndarray, is_clicked: np.ndarray) -> None:
        stream, page = logs.draw_stream_columns(self.rng, pages, self.ads, search_ids, is_clicked, self.ctr)
        train, test = np.flatnonzero(~pages.is_test[page]), np.flatnonzero(pages.is_test[page])
        self._append_by_day("trainSearchStream", _take_rows(stream, train), pages.seconds[page[train]], self.days)
        del stream["IsClick"]
        ids = self.test_row_count + 1 + np.arange(len(test))
        self.test_row_count += len(test)
        self.writer.append_rows("testSearchStream.tsv", {"ID": ids, **_take_rows(stream, test)})

    def _write_visits(self, users: Users, count: int) -> None:
        visits, seconds = logs.draw_visit_columns(self.rng, users, self.ads, count, self.days)
        self._append_by_day("VisitsStream", visits, seconds, self.days)
        requests = _take_rows(visits, np.flatnonzero(self.rng.random(count) < 0.05))
        requests["PhoneRequestDate"] = requests.pop("ViewDate")
        self.writer.append_rows("PhoneRequestsStream.tsv", requests)

    def _append_by_day(self, table: str, columns: dict[str, ColumnValues], seconds: np.ndarray, days: int) -> None:
        if not self.daily:
            self.writer.append_rows(f"{table}.tsv", columns)
            return
        row_days = seconds // SECONDS_PER_DAY
        for day in range(days):
            self.writer.append_rows(
                f"{table}-{logs.FIRST_DAY + np.timedelta64(day, 'D')}.tsv",
                _take_rows(columns, np.flatnonzero(row_days == day)),
            )


def _take_rows(columns: dict[str, ColumnValues], row_indices: np.ndarray) -> dict[str, ColumnValues]:
    return {name: column.take(row_indices) for name, column in columns.items()}
