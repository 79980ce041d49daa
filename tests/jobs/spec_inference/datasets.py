"""Three small datasets in realistic export formats. In each, every fourth item has a much higher CTR."""

import numpy as np
import pandas as pd

START_TIME = pd.Timestamp("2024-03-08")
SPECIAL_CHARACTER_COLUMNS = ["=Ad `id`.v2", '<b>"Site"</b>', "Bid (€, max.)", "Owner's {tags}", "Row #.`n`"]
SPECIAL_CHARACTER_SITES = ["=1+1", "<script>alert(1)</script>", 'it\'s `a`."b"', "[red]$x^{y$[/red]", "{{ 7*7 }}"]


def _draw_clicks(rng, items):
    return rng.random(len(items)) < np.where(items % 4 == 0, 0.5, 0.06)


def write_spreadsheet_export(directory, row_count=3_000):
    """Write and return one table without users, as a German-locale CSV.

    The file has a title line, separate date and time columns, and a row of totals.
    """
    rng = np.random.default_rng(0)
    times, ads = START_TIME + pd.to_timedelta(np.arange(row_count) * 190, "s"), rng.integers(40, size=row_count)
    clicks = _draw_clicks(rng, ads).astype(int)
    special_values = [
        [f"='{ad}'" for ad in ads],
        rng.choice(SPECIAL_CHARACTER_SITES, row_count),
        rng.gamma(2, size=row_count).round(2),
        ["|".join(rng.choice(["<i>", "a.b", "=c", "`d`"], 2, replace=False)) for _ in ads],
        np.arange(row_count) + 1,
    ]
    table = pd.DataFrame({"Date": times.strftime("%d.%m.%Y"), "Time": times.strftime("%H:%M:%S")})
    table[SPECIAL_CHARACTER_COLUMNS] = pd.DataFrame(dict(zip(SPECIAL_CHARACTER_COLUMNS, special_values, strict=True)))
    table = table.assign(Impressions=1, Clicks=clicks, Spend=clicks * rng.gamma(2, size=row_count).round(2))
    body = table.to_csv(sep=";", decimal=",", index=False, lineterminator="\r\n")
    totals_row = f"Total;;;;;;;{row_count};{clicks.sum()};\r\n"
    (directory / "Delivery report (March).csv").write_text(
        f"\ufeffDelivery report\r\n\r\n{body}{totals_row}", newline=""
    )
    return table


def write_shop_logs(directory, day_count=6, request_count=150):
    """Write daily files in three formats, and return the clicked (request_id, product_id) pairs.

    The time and the user are in `requests`. Clicks and orders are separate tables.
    """
    rng = np.random.default_rng(1)
    products = pd.DataFrame({"product_id": np.arange(40) + 500, "brand_id": np.arange(40) % 8})
    products.assign(list_price=rng.gamma(2, 20, 40).round(2)).to_csv(directory / "dim_product.csv", index=False)
    pd.DataFrame({"id": range(8), "tier": list("ABAB" * 2)}).to_csv(directory / "brands.tsv", sep="\t", index=False)
    clicked = set()
    for day in range(day_count):
        date = START_TIME + pd.Timedelta(days=day)
        requests = pd.DataFrame(
            {
                "requestId": [f"{number:016x}" for number in rng.integers(2**62, size=request_count)],
                "servedAt": date + pd.to_timedelta(np.sort(rng.integers(86_000, size=request_count)), "s"),
                "visitor": [{"id": f"v{user}", "os": "ab"[user % 2]} for user in rng.integers(60, size=request_count)],
            }
        )
        impressions = (
            requests.loc[requests.index.repeat(4)].reset_index(drop=True).rename(columns={"requestId": "request_id"})
        )
        impressions["rank"] = np.tile([1, 2, 3, 4], request_count)
        impressions["product_id"] = (
            np.concatenate([rng.choice(40, 4, replace=False) for _ in range(request_count)]) + 500
        )
        clicks = impressions[_draw_clicks(rng, impressions["product_id"])]
        clicks = clicks.assign(clicked_at=clicks["servedAt"] + pd.Timedelta(seconds=40))
        orders = clicks[::5].assign(visitor_id=lambda rows: [visitor["id"] for visitor in rows["visitor"]])
        orders = orders.rename(columns={"clicked_at": "ordered_at"})
        for name in (f"impressions/dt={date:%F}", f"requests/{date:%Y/%m/%d}", "clicks", "orders"):
            (directory / name).mkdir(parents=True, exist_ok=True)
        impressions[["request_id", "product_id", "rank"]].to_parquet(
            directory / f"impressions/dt={date:%F}/part-0.snappy.parquet"
        )
        requests = requests.assign(servedAt=requests["servedAt"].dt.as_unit("ms").astype("int64"))
        requests.to_json(directory / f"requests/{date:%Y/%m/%d}/events.json.gz", orient="records", lines=True)
        clicks[["request_id", "product_id", "clicked_at"]].to_csv(directory / f"clicks/{date:%Y%m%d}.csv", index=False)
        orders[["visitor_id", "product_id", "ordered_at"]].to_csv(directory / f"orders/{date:%Y%m%d}.csv", index=False)
        clicked |= set(zip(clicks["request_id"], clicks["product_id"], strict=True))
    return clicked


def write_news_logs(directory, page_count=700):
    """Write headerless TSV files, and return the clicked (page, item) pairs.

    Each row is a page, with the user's reading history and a list of labelled items such as `N3-1 N8-0`.
    """
    rng, clicked = np.random.default_rng(2), set()
    with open(directory / "behaviors.tsv", "w") as file:
        for page in range(1, page_count + 1):
            time = START_TIME + pd.Timedelta(minutes=13 * page)
            impressions = rng.choice(40, rng.integers(3, 7), replace=False)
            labels = _draw_clicks(rng, impressions).astype(int)
            history = " ".join(f"N{item}" for item in rng.choice(40, rng.integers(5), replace=False))
            labelled_items = " ".join(f"N{item}-{label}" for item, label in zip(impressions, labels, strict=True))
            user = f"U{rng.integers(50)}"
            print(page, user, f"{time:%-m/%-d/%Y %-I:%M:%S %p}", history, labelled_items, sep="\t", file=file)
            clicked |= {(page, f"N{item}") for item in impressions[labels == 1]}
    with open(directory / "news.tsv", "w") as file:
        for item in range(40):
            title = " ".join(rng.choice(["Mayor", "wins", '"record"', "storm", "team's", "new"], 5))
            print(f"N{item}", ["sports", "news", "autos"][item % 3], title, sep="\t", file=file)
    return clicked
