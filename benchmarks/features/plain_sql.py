"""The `avito` feature table in plain joins and windows, as an engineer would write it for this one dataset.

It has the obvious optimizations: each ad and search is hashed once, and histories are summed by key and day before any
window. It writes Parquet, and keeps neither typed tables nor state for the next day.
"""

from typing import Protocol

import numpy as np
import pandas as pd

from jobs.feature_table.aggregations.prior_fitting import MIN_GROUP_KEYS, fit_beta
from jobs.feature_table.aggregations.priors import DEFAULT_PRIOR

TABLES = {
    "search_stream": (
        "trainSearchStream",
        "SearchID long, AdID long, Position int, ObjectType int, HistCTR double, IsClick int",
    ),
    "searches": (
        "SearchInfo",
        "SearchID long, SearchDate timestamp, IPID long, UserID long, IsUserLoggedOn int, SearchQuery string, "
        "LocationID int, CategoryID int, SearchParams string",
    ),
    "users": ("UserInfo", "UserID long, UserAgentID int, UserAgentOSID int, UserDeviceID int, UserAgentFamilyID int"),
    "ads": (
        "AdsInfo",
        "AdID long, LocationID int, CategoryID int, Params string, Price double, Title string, IsContext int",
    ),
    "categories": ("Category", "CategoryID int, Level int, ParentCategoryID int, SubcategoryID int"),
    "locations": ("Location", "LocationID int, Level int, RegionID int, CityID int"),
    "visits": ("VisitsStream", "UserID long, IPID long, AdID long, ViewDate timestamp"),
}
_EARLIER_DAYS = "ORDER BY day ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING"
_ITEM = ("_item", "ad", "ad_title", "ad_price", "ad_category")
_SEARCH_IDS = {
    "user": "s.UserID", "ip": "IPID", "logged_on": "IsUserLoggedOn", "user_agent": "UserAgentID",
    "user_os": "UserAgentOSID", "user_device": "UserDeviceID", "user_agent_family": "UserAgentFamilyID",
    "search_location": "s.LocationID", "search_location_level": "l.Level", "search_region": "RegionID",
    "search_city": "CityID", "search_category": "s.CategoryID", "search_category_level": "c.Level",
    "search_parent_category": "ParentCategoryID", "search_subcategory": "SubcategoryID",
    "hour": "hour(SearchDate)", "weekday": "weekday(SearchDate)",
}  # fmt: skip
_AD_IDS = {
    "ad_category": "a.CategoryID", "ad_category_level": "Level", "ad_parent_category": "ParentCategoryID",
    "ad_subcategory": "SubcategoryID",
}  # fmt: skip


class SqlRunner(Protocol):
    """Runs Spark SQL. The few expressions that differ between engines are methods."""

    def define_table(self, name: str, query: str, materialize: bool = False) -> None: ...
    def fetch_frame(self, query: str) -> pd.DataFrame: ...
    def register_frame(self, name: str, rows: pd.DataFrame) -> None: ...
    def write_parquet(self, query: str, directory: str, by_day: bool) -> None: ...
    def make_tokenize_sql(self, text: str) -> str: ...
    def make_params_sql(self, text: str) -> str: ...
    def make_struct_sql(self, *fields: str) -> str: ...


def _make_hash_sql(value: str) -> str:
    return f"CASE WHEN {value} IS NOT NULL THEN xxhash64(CAST({value} AS string)) END"


def _make_ids_sql(sources: dict[str, str]) -> str:
    return ", ".join(f"{_make_hash_sql(value)} AS {name}" for name, value in sources.items())


def _make_hash_list_sql(texts: str, limit: int) -> str:
    return f"transform(slice({texts}, 1, {limit}), x -> xxhash64(x))"


def _make_item_sql(ad: str) -> str:
    values = (f"CAST({ad} AS string)", _make_hash_sql(ad), *_ITEM[2:])
    version = ", ".join(f"{value}, {value} IS NULL" for value in values)
    return f"{values[0]} AS _item, {values[1]} AS ad, xxhash64({version}) AS _version"


def _make_last_n_sql(runner: SqlRunner, order: tuple[str, ...], condition: str, length: int) -> str:
    entries = f"collect_list({runner.make_struct_sql(*order, '_version')}) FILTER (WHERE {condition})"
    return f"transform(slice(sort_array({entries}, false), 1, {length}), x -> x._version)"


def _make_context_sql(column: str, length: int) -> str:
    return f"slice(flatten(reverse_list(collect_list({column}) OVER earlier)), 1, {length}) AS _context_{column}"


def build_features(runner: SqlRunner, directory: str) -> None:
    _define_joins(runner)
    _define_histories(runner)
    rates = {"ad_ctr": "ad_days", "user_ctr": "user_days", "user_ad_ctr": "pair_days"}
    for name, table in rates.items():
        runner.register_frame(f"{name}_prior", _fit_priors(runner, table, grouped=name == "ad_ctr"))
    feedback = ", ".join(
        f"coalesce({table}.impressions, 0) AS {name}_impressions, coalesce({table}.clicks, 0) AS {name}_clicks, "
        f"(coalesce({table}.clicks, 0) + {name}_prior.a) / "
        f"(coalesce({table}.impressions, 0) + {name}_prior.a + {name}_prior.b) AS {name}"
        for name, table in rates.items()
    )
    runner.write_parquet(
        f"""SELECT r.day, SearchID, r.AdID, Position, IsClick AS label, SearchDate AS _time, r.user AS _user,
                   {_make_hash_sql("SearchID")} AS _page, ad, ad_title, ad_price, ad_price_rank, ad_price_ratio,
                   ad_params,
                   {_make_hash_sql("Position")} AS ad_position, HistCTR AS hist_ctr, search_query, search_params,
                   page_size,
                   {", ".join(f"r.{name}" for name in [*_AD_IDS, *_SEARCH_IDS])}, query_in_title, category_pair,
                   {feedback}, at_second - first_second AS user_ctr_since_first,
                   at_second - last_second AS user_ctr_since_last,
                   CASE WHEN r.ad_category_id IS NOT NULL THEN coalesce(visit_days.visits, 0) END AS category_visits,
                   _context_page, _context_clicked, _context_unclicked, _context_visited
            FROM targets r
            LEFT JOIN ad_days ON r.AdID = ad_days.AdID AND r.day = ad_days.day
            LEFT JOIN pair_days ON r.UserID = pair_days.UserID AND r.AdID = pair_days.AdID AND r.day = pair_days.day
            LEFT JOIN visit_days ON r.UserID = visit_days.UserID AND r.ad_category_id = visit_days.ad_category_id
                                 AND r.day = visit_days.day
            LEFT JOIN user_days ON r.UserID = user_days.UserID AND r.day = user_days.day
            LEFT JOIN ad_ctr_prior ON r.day = ad_ctr_prior.day AND r.parent = ad_ctr_prior.parent
            LEFT JOIN user_ctr_prior ON r.day = user_ctr_prior.day
            LEFT JOIN user_ad_ctr_prior ON r.day = user_ad_ctr_prior.day""",
        f"{directory}/features",
        by_day=True,
    )
    runner.write_parquet(
        f"""SELECT {_make_item_sql("seen.AdID")}, {", ".join(_ITEM[2:])}
            FROM (SELECT AdID FROM search_stream UNION SELECT AdID FROM visits) seen
            LEFT JOIN ad_features a ON seen.AdID = a.AdID""",
        f"{directory}/items",
        by_day=False,
    )


def _define_joins(runner: SqlRunner) -> None:
    runner.define_table(
        "ad_features",
        f"""SELECT AdID, a.CategoryID AS ad_category_id, ParentCategoryID AS parent_id, Price AS ad_price,
                   {runner.make_tokenize_sql("Title")} AS title_words,
                   {_make_hash_list_sql(runner.make_tokenize_sql("Title"), 32)} AS ad_title,
                   {_make_hash_list_sql(runner.make_params_sql("Params"), 64)} AS ad_params, {_make_ids_sql(_AD_IDS)}
            FROM ads a LEFT JOIN categories c ON a.CategoryID = c.CategoryID""",
        materialize=True,
    )
    runner.define_table(
        "pages",
        f"""SELECT SearchID, SearchDate, s.UserID, s.CategoryID AS search_category_id,
                   unix_seconds(SearchDate) AS at_second, CAST(floor(unix_seconds(SearchDate) / 86400) AS int) AS day,
                   {runner.make_tokenize_sql("SearchQuery")} AS query_words,
                   {_make_hash_list_sql(runner.make_tokenize_sql("SearchQuery"), 32)} AS search_query,
                   {_make_hash_list_sql(runner.make_params_sql("SearchParams"), 64)} AS search_params,
                   {_make_ids_sql(_SEARCH_IDS)}
            FROM searches s LEFT JOIN users u ON s.UserID = u.UserID
            LEFT JOIN locations l ON s.LocationID = l.LocationID
            LEFT JOIN categories c ON s.CategoryID = c.CategoryID""",
    )
    runner.define_table(
        "shown", f"SELECT *, {_make_item_sql('AdID')} FROM search_stream LEFT JOIN ad_features USING (AdID)"
    )
    runner.define_table(
        "in_page",
        f"""SELECT *, count(*) OVER page AS page_size, ad_price / nullif(avg(ad_price) OVER page, 0) AS ad_price_ratio,
                   collect_list({runner.make_struct_sql("Position", "AdID", "_version")}) OVER page AS page_items,
                   collect_list(ad_price) OVER page AS prices
            FROM shown WINDOW page AS (PARTITION BY SearchID)""",
    )
    runner.define_table(
        "targets",
        """SELECT *, coalesce(parent_id, -1) AS parent,
                  CASE WHEN ad_price IS NOT NULL THEN array_size(array_filter(prices, x -> x > ad_price))
                       + (array_size(array_filter(prices, x -> x = ad_price)) + 1) / 2 END AS ad_price_rank,
                  transform(slice(array_filter(sort_array(page_items, true),
                  x -> x.Position != Position OR x.AdID != AdID),
                                  1, 4), x -> x._version) AS _context_page,
                  CASE WHEN title_words IS NOT NULL THEN array_size(array_intersect(query_words, title_words))
                       / nullif(array_size(array_distinct(query_words)), 0) END AS query_in_title,
                  xxhash64(concat(coalesce(CAST(ad_category_id AS string), ''), chr(31),
                                  coalesce(CAST(search_category_id AS string), ''))) AS category_pair
           FROM in_page JOIN pages USING (SearchID) WHERE ObjectType = 3""",
        materialize=True,
    )
    runner.define_table(
        "viewed",
        f"""SELECT UserID, ad_category_id, unix_seconds(ViewDate) AS at_second, {_make_item_sql("AdID")},
                   CAST(floor(unix_seconds(ViewDate) / 86400) AS int) AS day
            FROM visits LEFT JOIN ad_features USING (AdID)""",
        materialize=True,
    )


def _define_histories(runner: SqlRunner) -> None:
    """Define tables with one row for each key and day, holding the aggregates of the key's earlier days."""
    totals = "sum(n) OVER so_far AS total_n, sum(c) OVER so_far AS total_c, lead(day) OVER so_far AS next_day"

    def make_windows_sql(key: str) -> str:
        return f"WINDOW earlier AS (PARTITION BY {key} {_EARLIER_DAYS}), so_far AS (PARTITION BY {key} ORDER BY day)"

    decay_weight = "pow(2, (at_second / 86400 - day) / 7)"
    runner.define_table(
        "ad_days",
        f"""SELECT AdID, parent, day, {totals},
                   sum(decayed_n * pow(2, (day - 16000) / 7)) OVER earlier * pow(2, (16000 - day) / 7) AS impressions,
                   sum(decayed_c * pow(2, (day - 16000) / 7)) OVER earlier * pow(2, (16000 - day) / 7) AS clicks
            FROM (SELECT AdID, parent, day, count(*) AS n, sum(IsClick) AS c, sum({decay_weight}) AS decayed_n,
                         sum(IsClick * {decay_weight}) AS decayed_c FROM targets GROUP BY AdID, parent, day)
            {make_windows_sql("AdID")}""",
        materialize=True,
    )
    counts = "sum(n) OVER earlier AS impressions, sum(c) OVER earlier AS clicks"
    runner.define_table(
        "pair_days",
        f"""SELECT UserID, AdID, day, {totals}, {counts}
            FROM (SELECT UserID, AdID, day, count(*) AS n, sum(IsClick) AS c FROM targets GROUP BY UserID, AdID, day)
            {make_windows_sql("UserID, AdID")}""",
        materialize=True,
    )
    newest = ("at_second", "SearchID", "AdID", "Position")
    runner.define_table(
        "user_days",
        f"""SELECT UserID, day, {totals}, {counts}, min(first_at) OVER earlier AS first_second,
                   max(last_at) OVER earlier AS last_second, {_make_context_sql("clicked", 20)},
                   {_make_context_sql("unclicked", 20)},
                   {_make_context_sql("visited", 10)}
            FROM (SELECT UserID, day, count(*) AS n, sum(IsClick) AS c, min(at_second) AS first_at,
                         max(at_second) AS last_at, {_make_last_n_sql(runner, newest, "IsClick = 1", 20)} AS clicked,
                         {_make_last_n_sql(runner, newest, "IsClick = 0", 20)} AS unclicked
                         FROM targets GROUP BY UserID, day)
            FULL JOIN (SELECT UserID, day, {_make_last_n_sql(runner, ("at_second", "_item"), "true", 10)} AS visited
                       FROM viewed GROUP BY UserID, day) USING (UserID, day) {make_windows_sql("UserID")}""",
        materialize=True,
    )
    runner.define_table(
        "visit_days",
        f"""SELECT UserID, ad_category_id, day, sum(n) OVER (PARTITION BY UserID,
                   ad_category_id {_EARLIER_DAYS}) AS visits
            FROM (SELECT UserID, ad_category_id, day, sum(n) AS n
                  FROM (SELECT UserID, ad_category_id, day, 1 AS n FROM viewed
                        UNION ALL SELECT UserID, ad_category_id, day, 0 AS n FROM targets)
                  GROUP BY UserID, ad_category_id, day)""",
    )


def _fit_priors(runner: SqlRunner, table: str, grouped: bool) -> pd.DataFrame:
    cells = runner.fetch_frame(
        f"""SELECT {"parent" if grouped else "0 AS parent"}, total_n, total_c, day,
                   coalesce(next_day, 99999) AS next_day, count(*) AS key_count
            FROM {table} WHERE total_n > 0 GROUP BY ALL"""
    )

    def fit_prior(active_cells: pd.DataFrame) -> tuple[float, float]:
        histogram = active_cells.groupby(["total_n", "total_c"])["key_count"].sum().reset_index()
        return fit_beta(*np.ascontiguousarray(histogram.to_numpy(float).T)) if len(active_cells) else DEFAULT_PRIOR

    rows = []
    for day in np.unique(cells["day"]).tolist():
        active_cells = cells[(cells["day"] < day) & (day <= cells["next_day"])]
        overall = fit_prior(active_cells)
        for parent in np.unique(cells["parent"]).tolist():
            group_cells = active_cells[active_cells["parent"] == parent]
            rows.append(
                (
                    day,
                    parent,
                    *(
                        fit_prior(group_cells)
                        if grouped and group_cells["key_count"].sum() >= MIN_GROUP_KEYS
                        else overall
                    ),
                )
            )
    return pd.DataFrame(rows, columns=["day", "parent", "a", "b"])
