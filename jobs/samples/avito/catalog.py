"""The static tables: ads, categories and locations."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jobs.samples.avito import vocabulary
from jobs.samples.avito.vocabulary import CATEGORIES_PER_PARENT, NOUNS_PER_CATEGORY, PARENT_COUNT
from jobs.samples.generation import draw_zipf
from jobs.samples.strings import ColumnValues, concat_strings, keep_where, take_strings

CATEGORY_COUNT = PARENT_COUNT * CATEGORIES_PER_PARENT
LOCATION_COUNT = 400
_REGION_COUNT = 20
_MAX_CONTEXT_ADS = 28_570
_MAX_REGULAR_ADS = 3_000_000

# Subcategories, then their parents, then the root.
CATEGORY_IDS = np.array([*range(13, 12 + CATEGORY_COUNT), 250_001, *range(1, PARENT_COUNT + 1), 0])
_UNLISTED_CATEGORY = CATEGORY_COUNT - 2  # Omitted from Category.tsv.
LOCATION_IDS = np.array([1_250_001, *range(7, 7 + 3 * (LOCATION_COUNT - 1), 3)])


class Ads:
    """Context ads come first. Ad `i` belongs to parent category `i % PARENT_COUNT`. Low indices are most popular."""

    def __init__(self, rng: np.random.Generator, row_count: int) -> None:
        self.context_count = PARENT_COUNT * int(np.clip(3 * row_count**0.5, 60, _MAX_CONTEXT_ADS) // PARENT_COUNT)
        count = self.context_count + PARENT_COUNT * int(np.clip(row_count / 10, 120, _MAX_REGULAR_ADS) // PARENT_COUNT)
        self.condition, self.offer, self.seller = (
            rng.integers(len(choices), size=count, dtype=np.int8)
            for choices in (vocabulary.CONDITIONS, vocabulary.OFFERS, vocabulary.SELLERS)
        )
        self.ids = rng.permutation(count) + 1
        parent = np.arange(count) % PARENT_COUNT
        self.category = parent * CATEGORIES_PER_PARENT + draw_zipf(rng, CATEGORIES_PER_PARENT, count, 1)
        self.relative_price = rng.standard_normal(count, np.float32)  # The log price's z-score within its category.
        self.quality = rng.standard_normal(count, np.float32)  # Latent: observable only through clicks and HistCTR.
        self.appeal = _get_effects(vocabulary.CONDITIONS)[self.condition] + _get_effects(vocabulary.OFFERS)[self.offer]
        self.satisfaction = _get_effects(vocabulary.SELLERS)[self.seller]  # A click's effect on later clicks.

    def draw_ads(self, rng: np.random.Generator, parent: np.ndarray, is_context: bool) -> np.ndarray:
        """Draw one ad index for each parent category in `parent`."""
        start, count = self.get_index_range(is_context)
        return start + PARENT_COUNT * draw_zipf(rng, count // PARENT_COUNT, len(parent)) + parent

    def get_index_range(self, is_context: bool) -> tuple[int, int]:
        """Return the first index and the count of the context ads, or of the regular ads."""
        return (0, self.context_count) if is_context else (self.context_count, len(self.ids) - self.context_count)


def _get_effects(effects: dict[str, float]) -> np.ndarray:
    return np.array(list(effects.values()), np.float32)


def draw_nouns(rng: np.random.Generator, category: np.ndarray) -> pa.Array:
    noun_indices = category * NOUNS_PER_CATEGORY + rng.integers(NOUNS_PER_CATEGORY, size=len(category))
    return take_strings(vocabulary.NOUNS, noun_indices)


def draw_ad_columns(rng: np.random.Generator, ads: Ads, ad_indices: np.ndarray) -> dict[str, ColumnValues]:
    ad_indices = ad_indices[rng.random(len(ad_indices)) > 0.003]  # Some ads are missing from AdsInfo.tsv.
    count = len(ad_indices)
    category, is_context = ads.category[ad_indices], ad_indices < ads.context_count
    noun = draw_nouns(rng, category)
    color = take_strings(vocabulary.COLORS, draw_zipf(rng, len(vocabulary.COLORS), count))
    extra_param = take_strings(vocabulary.AD_PARAMS, draw_zipf(rng, len(vocabulary.AD_PARAMS), count, 1))
    params = concat_strings("{175:'", noun, "', 633:'", color, "'", extra_param, "}")
    typical_price = np.geomspace(1_500, 12_000, CATEGORY_COUNT)[category]
    price = np.maximum(10, np.round(typical_price * np.exp(ads.relative_price[ad_indices]), -1)).astype(np.int64)
    return {
        "AdID": ads.ids[ad_indices],
        "LocationID": keep_where(~is_context, LOCATION_IDS[draw_zipf(rng, LOCATION_COUNT, count)]),
        "CategoryID": keep_where(rng.random(count) > 0.003, CATEGORY_IDS[category]),
        "Params": keep_where(rng.random(count) > 0.1, params),
        "Price": keep_where(rng.random(count) > 0.01, price),
        "Title": _draw_titles(rng, ads, ad_indices, noun),
        "IsContext": is_context.astype(np.int8),
    }


def _draw_titles(rng: np.random.Generator, ads: Ads, ad_indices: np.ndarray, noun: pa.Array) -> pa.Array:
    count = len(ad_indices)
    brand = take_strings(vocabulary.BRANDS, draw_zipf(rng, len(vocabulary.BRANDS), count))
    model = keep_where(rng.random(count) < 0.3, concat_strings(" ", draw_zipf(rng, 5_000, count) + 1))
    terms = concat_strings(
        take_strings(list(vocabulary.CONDITIONS), ads.condition[ad_indices]),
        take_strings(list(vocabulary.OFFERS), ads.offer[ad_indices]),
        take_strings(list(vocabulary.SELLERS), ads.seller[ad_indices]),
        separator=" ",
    )
    # One title in 200 is quoted like a CSV field, one has an inch mark, and one starts with a quoted brand.
    quoting_style = rng.integers(200, size=count)
    titles = concat_strings(noun, " ", brand, model, ", ", terms)
    titles = keep_where(quoting_style == 0, concat_strings('"', noun, ' ""', brand, '"", ', terms, '"'), titles)
    titles = keep_where(quoting_style == 1, concat_strings(noun, " ", brand, ' 19", ', terms), titles)
    return keep_where(quoting_style == 2, concat_strings('"', brand, '" ', pc.utf8_lower(noun), ", ", terms), titles)


def make_category_columns() -> dict[str, ColumnValues]:
    indices = np.arange(len(CATEGORY_IDS))
    level = np.repeat([3, 2, 1], [CATEGORY_COUNT, PARENT_COUNT, 1])
    parent = np.concatenate(
        [np.arange(CATEGORY_COUNT) // CATEGORIES_PER_PARENT, np.arange(PARENT_COUNT), [PARENT_COUNT]]
    )
    order = np.argsort(CATEGORY_IDS)
    order = order[order != _UNLISTED_CATEGORY]
    return {
        "CategoryID": CATEGORY_IDS[order],
        "Level": level[order],
        "ParentCategoryID": parent[order] + 1,
        "SubcategoryID": np.minimum(indices, CATEGORY_COUNT)[order] + 1,
    }


def make_location_columns() -> dict[str, ColumnValues]:
    indices = np.argsort(LOCATION_IDS)
    level = np.select([indices == 0, indices % 15 == 5], [1, 2], 3)
    return {
        "LocationID": LOCATION_IDS[indices],
        "Level": level,
        "RegionID": keep_where(level > 1, indices % _REGION_COUNT + 1),
        "CityID": keep_where(level > 2, indices + 1),
    }
