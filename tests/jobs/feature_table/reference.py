"""A brute-force implementation of the feature table of `random_logs.SPEC`, in which every row scans the entire log."""

import math
import re
from collections import Counter, defaultdict
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import NamedTuple

import numpy as np
import xxhash

from jobs.feature_table.aggregations.prior_fitting import fit_beta
from schemas.features import AggregateFeature, EventCountFeature, ValueAggregateFeature
from schemas.timing import parse_duration

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
ONE_DAY = timedelta(days=1)


def hash_value(value):
    if value is None:
        return None
    return int.from_bytes(xxhash.xxh64_digest(str(value).encode(), seed=42), "big", signed=True)


def tokenize_text(text):
    return None if text is None else re.findall(r"[東京]|[^\W東京]+", text.lower())


def to_vector(elements):
    is_valid = elements and any(elements) and all(value is not None and abs(value) < 3e38 for value in elements)
    return list(map(float, elements)) if is_valid else None


def compute_similarities(vector, clicked_vectors):
    """Return the cosine of `vector` to the mean direction of `clicked_vectors`, and the largest cosine to one."""
    directions = [np.array(other) / math.hypot(*other) for other in clicked_vectors if other]
    if not vector or not directions:
        return None, None
    direction, total = np.array(vector) / math.hypot(*vector), sum(directions)
    mean_cosine = float(direction @ total / math.hypot(*total)) if math.hypot(*total) > 1e-6 else None
    return mean_cosine, max(float(direction @ other) for other in directions)


def to_timedelta(duration):
    return timedelta(microseconds=parse_duration(duration)) if duration else None


def floor_to_day(time):
    return time.replace(hour=0, minute=0, second=0)


def ceil_to_day(time):
    return time if time == floor_to_day(time) else floor_to_day(time) + ONE_DAY


class CountedEvent(NamedTuple):
    time: datetime
    updates_recency: bool
    impressions: int
    clicks: int


class ValueEvent(NamedTuple):
    time: datetime
    value: float


def compute_reference_table(spec, log, is_excluded=lambda row: False):
    """Return the expected result of `read_table`. Rows for which `is_excluded` is true get no label."""
    reference = ReferenceFeatures(spec, log, is_excluded)
    return {(row["view"], row["ad"]): reference.compute_row(row) for row in reference.rows if row["paid"]}


class ReferenceFeatures:
    def __init__(self, spec, log, is_excluded):
        self.spec, self.log = spec, log
        self.lag, self.expiry = to_timedelta(spec.history.lag), to_timedelta(spec.history.expiry)
        page_times = {
            view: min(row["at"] for row in log.impressions if row["view"] == view)
            for view in {row["view"] for row in log.impressions}
        }
        self.rows = [self.join_row(row, page_times[row["view"]]) for row in log.impressions]
        self.visits = [
            self.join_row({"viewer": visit["visitor"], "ad": visit["viewed"], "at": visit["at"]} | visit, visit["at"])
            for visit in log.visits
        ]
        # The click table is complete through its last day. A window that ends later is open.
        self.click_watermark = floor_to_day(max(click["at"] for click in log.clicks)) + ONE_DAY
        for row in self.rows:
            row["outcome"], row["available_at"], row["label"] = self.attribute_outcome(row)
            if not row["paid"] or is_excluded(row):
                row["outcome"] = row["label"] = None
        self.group_events, self.fit_prior = cache(self.group_events), cache(self.fit_prior)
        for row in self.rows:
            row["numbers"] = self.compute_numbers(row)

    def join_row(self, row, time):
        ad = next((ad for ad in self.log.ads if ad["ad"] == row["ad"]), dict.fromkeys(self.log.ads[0]))
        prices = [price for price in self.log.prices if price["ad"] == row["ad"] and (price["since"] or EPOCH) <= time]
        price = max(prices, key=lambda price: price["since"] or EPOCH, default={})
        return ad | row | {"time": time, "price": price.get("price"), "content": to_vector(price.get("embedding"))}

    def attribute_outcome(self, row):
        """Return the outcome, the time at which it is available, and the label."""
        if not self.spec.impressions.clicks:
            return row["click"], row["at"], row["click"]
        window_end = row["time"] + to_timedelta(self.spec.impressions.clicks.window)
        is_closed = window_end < self.click_watermark
        click_times = [
            click["at"]
            for click in self.log.clicks
            if (click["view"], click["ad"]) == (row["view"], row["ad"]) and row["time"] <= click["at"] <= window_end
        ]
        if click_times:
            return 1, min(click_times), 1 if is_closed else None
        return (0, window_end, 0) if is_closed else (None, None, None)

    def get_refresh_interval(self, feature):
        return to_timedelta(feature and feature.refresh) or to_timedelta(self.spec.history.refresh)

    def get_cutoff(self, time, feature=None):
        interval = self.get_refresh_interval(feature)
        return EPOCH + (time - self.lag - EPOCH) // interval * interval

    def get_label_time(self, row):
        clicks = self.spec.impressions.clicks
        return row["time"] + to_timedelta(clicks.window) if clicks else row["at"]

    def group_events(self, feature_name):
        """Return the events that a feature counts, by key."""
        feature = self.spec.features[feature_name]
        counts_visits = feature.event_name is not None
        events_by_key = defaultdict(list)
        for row in self.visits if counts_visits else [row for row in self.rows if row["paid"]]:
            events = events_by_key[tuple(row[source] for source in feature.sources)]
            if isinstance(feature, ValueAggregateFeature):
                factor, _, column = feature.value_source.rpartition(" * ")
                if row[column] is not None and (column != "dwell" or row["label"] is not None):
                    time = self.get_label_time(row) if column == "dwell" else row["at"]
                    events.append(ValueEvent(time, float(factor or 1) * row[column]))
                continue
            events.append(CountedEvent(row["at"], True, int(counts_visits), 0))
            if row.get("outcome") is not None:
                events.append(CountedEvent(row["available_at"], False, 1, row["outcome"]))
        return dict(events_by_key)

    def select_visible_events(self, feature, events, time, window):
        """Return the events that a row at `time` sees. A key that is idle for longer than the expiry is reset."""
        cutoff, interval = self.get_cutoff(time, feature), self.get_refresh_interval(feature)
        published_events = sorted(event for event in events if event.time < cutoff)
        if window:
            return [event for event in published_events if event.time >= cutoff - window]
        if not self.expiry:
            return published_events
        unexpired_events, expires_at = [], None
        for event in published_events:
            period = (event.time - EPOCH) // interval + 1
            first_visible_day = ceil_to_day(EPOCH + period * interval + self.lag)
            if expires_at and first_visible_day > expires_at:
                unexpired_events = []
            unexpired_events.append(event)
            expires_at = first_visible_day + self.expiry
        return unexpired_events if unexpired_events and time < expires_at else []

    def fit_prior(self, feature_name, day_start, group):
        feature, totals = self.spec.features[feature_name], {}
        for key, all_events in self.group_events(feature_name).items():
            longest_window = max(map(to_timedelta, feature.window), default=None)
            events = self.select_visible_events(feature, all_events, day_start, longest_window)
            impressions = sum(event.impressions for event in events)
            if impressions and None not in key[: len(feature.feedback)]:
                totals[key] = impressions, sum(event.clicks for event in events)
        group_totals = {key: counts for key, counts in totals.items() if feature.prior_by and key[-1] == group}
        histogram = sorted(Counter((group_totals if len(group_totals) >= 20 else totals).values()).items())
        if not histogram:
            return 0.5, 9.5
        return fit_beta(*np.array([(*counts, key_count) for counts, key_count in histogram], float).T.copy())

    def compute_aggregate(self, feature_name, row, window):
        feature, name = self.spec.features[feature_name], f"{feature_name}_{window}" if window else feature_name
        counts_visits = isinstance(feature, EventCountFeature)
        key = tuple(row[source] for source in feature.sources)
        if None in key[: len(key) - len(getattr(feature, "prior_by", []))]:
            return dict.fromkeys(feature.get_numeric_outputs(feature_name))
        all_events = self.group_events(feature_name).get(key, [])
        events = self.select_visible_events(feature, all_events, row["time"], to_timedelta(window))
        half_life, cutoff = to_timedelta(feature.half_life), self.get_cutoff(row["time"], feature)
        decays = [0.5 ** ((cutoff - event.time) / half_life) if half_life else 1.0 for event in events]
        if isinstance(feature, ValueAggregateFeature):
            values = [decay * event.value for event, decay in zip(events, decays, strict=True)]
            results = {"sum": math.fsum(values), "min": min(values, default=None), "max": max(values, default=None)}
            results["mean"] = results["sum"] / sum(decays) if values else None
            return {name: results[feature.function]}
        impressions = clicks = 0.0
        for event, decay in zip(events, decays, strict=True):
            impressions += decay * event.impressions
            clicks += decay * event.clicks
        numbers = {name: impressions}
        if not counts_visits:
            a, b = self.fit_prior(feature_name, floor_to_day(row["time"]), key[-1] if feature.prior_by else None)
            rate = (clicks + a) / (impressions + a + b)
            numbers = {name: rate, f"{name}_impressions": impressions, f"{name}_clicks": clicks}
        if feature.recency:
            ages = [(row["time"] - event.time).total_seconds() for event in events if event.updates_recency]
            numbers |= {f"{name}_since_first": max(ages, default=None), f"{name}_since_last": min(ages, default=None)}
        return numbers

    def compute_numbers(self, row):
        numbers = {"position": float(row["slot"]), "cost": row["price"]}
        for name, feature in self.spec.features.items():
            for window in feature.window or [None] if isinstance(feature, AggregateFeature) else ():
                numbers |= self.compute_aggregate(name, row, window)
        return numbers

    def compute_in_page_features(self, row, page_rows):
        columns = {}
        for name, value in row["numbers"].items():
            if name.startswith(("cost", "ad_ctr", "decayed_ctr")):
                values = [other["numbers"][name] for other in page_rows if other["numbers"][name] is not None]
                rank = ratio = None
                if value is not None:
                    untied_values = [other for other in values if not math.isclose(other, value, rel_tol=1e-11)]
                    tie_count = len(values) - len(untied_values)
                    rank = sum(other > value for other in untied_values) + (tie_count + 1) / 2
                    ratio = value * len(values) / sum(values) if sum(values) else None
                columns |= {f"{name}_rank": rank, f"{name}_ratio": ratio}
        return columns

    def make_item(self, row):
        title = tokenize_text(row["title"])
        hashes = None if title is None else [hash_value(word) for word in title[:3]]
        fields = {"ad_id": hash_value(row["ad"]), "cost": row["price"], "words": hashes, "content": row["content"]}
        return {"_item": str(row["ad"])} | fields

    def compute_contexts(self, row, page_rows):
        cutoff = self.get_cutoff(row["time"])

        def is_visible(other, available_at):
            is_same_user = row["viewer"] is not None and other["viewer"] == row["viewer"]
            is_expired = self.expiry and available_at < cutoff - self.expiry
            return is_same_user and available_at < cutoff and not is_expired

        def find_history(outcome):
            history = [other for other in self.rows if other["outcome"] == outcome]
            history = [other for other in history if is_visible(other, other["available_at"])]
            history.sort(key=lambda other: (other["available_at"], other["time"], other["view"], other["ad"]))
            return history[::-1]

        def get_dwell(context, entry):
            is_known = (
                context.endswith("clicked") and entry["label"] is not None and self.get_label_time(entry) < cutoff
            )
            return entry["dwell"] if is_known and entry["dwell"] is not None else math.nan

        neighbours = [other for other in page_rows if other is not row]
        visits = [visit for visit in self.visits if is_visible(visit, visit["at"])]
        entries_by_context = {
            "page": sorted(neighbours, key=lambda other: (other["slot"], other["ad"]))[:2],
            "clicked": find_history(1)[:3],
            "unclicked": find_history(0)[:4],
            "visited": sorted(visits, key=lambda visit: (visit["at"], str(visit["ad"])))[::-1][:2],
        }
        similarities = compute_similarities(
            row["content"], [entry["content"] for entry in entries_by_context["clicked"]]
        )
        columns = dict(zip(["content_similarity", "content_similarity_max"], similarities, strict=True))
        for name, entries in entries_by_context.items():
            columns[f"_context_{name}"] = [self.make_item(entry) for entry in entries]
            for number in ("position", "ad_ctr"):
                values = [entry.get("numbers", {}).get(number, math.nan) for entry in entries]
                columns[f"_context_{name}_{number}"] = values
            if "dwell" in self.spec.contexts.numbers:
                columns[f"_context_{name}_dwell"] = [get_dwell(name, entry) for entry in entries]
        return columns

    def compute_row(self, row):
        page_rows = [other for other in self.rows if other["view"] == row["view"]]
        tags = None if row["topics"] is None else [hash_value(topic) for topic in row["topics"].split(" | ")]
        query, title, item = tokenize_text(row["query"]), tokenize_text(row["title"]), self.make_item(row)
        cross = "\x1f".join("" if value is None else str(value) for value in (row["section"], row["viewer"]))
        columns = {
            "view": row["view"],
            "ad": row["ad"],
            "label": row["label"],
            "_time": row["time"],
            "_user": hash_value(row["viewer"]),
            "_page": hash_value(row["view"]),
            "ad_id": item["ad_id"],
            "words": item["words"],
            "content": row["content"],
            "topic_tags": tags,
            "scored_tags": tags,
            "scored_tags_weights": tags and row["topic_scores"],
            "section_viewer": hash_value(cross),
            "hour": hash_value(row["time"].hour),
            "weekday": hash_value(row["time"].weekday()),
            "query_overlap": len({*query} & {*title}) / len({*query}) if query and title else None,
            "page_size": float(len(page_rows)),
        }
        if self.spec.impressions.outcomes:
            columns["_outcome_dwell"] = None if row["label"] is None else row["dwell"]
        columns |= row["numbers"] | self.compute_in_page_features(row, page_rows)
        return columns | self.compute_contexts(row, page_rows)
