"""A feature table of `tests.tables` with row weights and outcomes, whose expected values are known."""

import numpy as np
import pyarrow as pa

from tests.tables import make_rows, make_spec, replace_columns, write_table

OUTCOMES = ["liked", "bought", "cost", "seconds"]
TARGETS = ["liked", {"name": "bought", "after_click": True}, {"name": "cost", "after_click": True}, "seconds"]


def _make_sections():
    raw_spec = make_spec().to_dict()
    raw_spec["tables"]["log"]["columns"] |= dict.fromkeys([*OUTCOMES, "importance"], "double")
    raw_spec["impressions"] |= {"outcomes": OUTCOMES, "weight": "importance"}
    return {name: raw_spec[name] for name in ("tables", "impressions")}


# The spec sections that describe `make_outcome_table`'s tables.
OUTCOME_SECTIONS = _make_sections()


def make_outcome_table(directory, row_count):
    """Return the manifest. The column `expected_NAME` has each outcome's expected value per impression.

    `liked` and `seconds` depend on the click. `bought` and `cost` are null without one. 30% of all values are null.
    """
    rows, items = make_rows(row_count, signals=["ad"])
    rng, clicks, click_rates = np.random.default_rng(1), rows["label"].to_numpy(), rows["truth"].to_numpy()
    site, device = (np.unique(rows[name].to_numpy(), return_inverse=True)[1] for name in ("site", "device"))
    like_rates, conversion_rates = 0.05 + 0.1 * device, 0.1 + 0.2 * site
    mean_costs, mean_seconds = 1.0 + 2 * site, 1000.0 * 2**device
    noise = rng.lognormal(-0.125, 0.5, size=(2, row_count))  # Its mean is 1.
    values_and_means = {
        "liked": (rng.random(row_count) < like_rates + 0.3 * clicks, like_rates + 0.3 * click_rates),
        "bought": (np.where(clicks, rng.random(row_count) < conversion_rates, np.nan), click_rates * conversion_rates),
        "cost": (np.where(clicks, mean_costs * noise[0], np.nan), click_rates * mean_costs),
        "seconds": (mean_seconds * (1 + clicks) * noise[1], mean_seconds * (1 + click_rates)),
    }
    columns = {"_weight": rng.uniform(5, 15, row_count)}
    for name, (values, means) in values_and_means.items():
        columns[f"_outcome_{name}"] = pa.array(values * 1.0, mask=np.isnan(values) | (rng.random(row_count) < 0.3))
        columns[f"expected_{name}"] = means
    return write_table(directory, replace_columns(rows, **columns), items, spec=make_spec(**OUTCOME_SECTIONS))
