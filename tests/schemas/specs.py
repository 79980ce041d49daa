"""A small spec that tests modify with overrides."""

from schemas.loading import load_spec

SHOP_SPEC_YAML = """
tables:
  log:
    path: log.csv
    columns: {page: long, at: timestamp, user: long, ad: long, price: double, hit: int}
  ads: {path: ads.csv, key: ad, columns: {ad: long, brand: string}}
  visits: {path: visits.csv, time: at, optional: true, columns: {user: long, ad: long, at: timestamp}}
impressions:
  from: log
  join: [{table: ads, on: ad}]
  key: [page, ad]
  time: at
  user: user
  item: ad
  page: page
  label: hit
history: {refresh: 1d, lag: 0}
events:
  visited: {table: visits, user: user, item: ad, length: 3}
features:
  brand: {category: brand}
  price: {number: price}
  ad_ctr: {feedback: ad}
contexts: {clicked: 5, fields: brand}
model: {name: dcn, features: [brand, price], depth: 2}
"""


def write_spec(directory, text=SHOP_SPEC_YAML):
    path = directory / "shop.yaml"
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return path


def load_shop_spec(directory, *overrides, model=None):
    return load_spec(str(write_spec(directory)), overrides, model)
