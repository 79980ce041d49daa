"""A block of users and their search result pages."""

import numpy as np

from jobs.samples.avito.catalog import LOCATION_COUNT, Ads
from jobs.samples.avito.vocabulary import PARENT_COUNT
from jobs.samples.generation import draw_weighted, draw_zipf

SECONDS_PER_DAY = 86_400
POSITIONS = np.array([1, 2, 6, 7, 8])
IS_CONTEXT = np.array([True, False, False, True, False])
# These give the real 3.64 rows and 1.76 context rows per search.
_FILL_PROBABILITIES = np.array([1.0, 0.8, 0.55, 0.76, 0.53])
ROWS_PER_USER = 95
OS_COUNT = 8
_TEST_FRACTION = 0.04
_HOURLY_WEIGHTS = 1.15 - np.cos((np.arange(24) - 3) * np.pi / 12)


class Users:
    def __init__(self, rng: np.random.Generator, ids: np.ndarray) -> None:
        self.ids = ids
        self.activity = rng.lognormal(sigma=1.1, size=len(ids))
        self.click_bias = rng.standard_normal(len(ids))  # Latent.
        self.interests = draw_zipf(rng, PARENT_COUNT, (len(ids), 2))  # Two parent categories per user.
        self.os_index = draw_zipf(rng, OS_COUNT, len(ids), 1)
        self.is_logged_on = rng.random(len(ids)) < 0.32
        self.location = draw_zipf(rng, LOCATION_COUNT, len(ids))

    def draw_interests(self, rng: np.random.Generator, user: np.ndarray) -> np.ndarray:
        """Draw the parent category of one search or visit for each index in `user`."""
        favorite = self.interests[user, rng.integers(2, size=len(user))]
        return np.where(rng.random(len(user)) < 0.6, favorite, draw_zipf(rng, PARENT_COUNT, len(user)))

    def draw_ip_ids(self, rng: np.random.Generator, user: np.ndarray) -> np.ndarray:
        """Draw an IP id for each index in `user`, usually that user's primary one. Users may share an IP id."""
        return self.ids[user] * 7 // 10 * 3 + draw_zipf(rng, 3, len(user), 0.1) + 1


class Pages:
    """Searches in id order, which differs from time order."""

    def __init__(self, rng: np.random.Generator, users: Users, ads: Ads, row_count: int, days: int) -> None:
        train, test = _draw_filled_slots(rng, row_count), _draw_filled_slots(rng, 1 + int(row_count * _TEST_FRACTION))
        order = rng.permutation(len(train) + len(test))
        self.is_shown = np.vstack([train, test])[order]  # [pages, positions]
        self.is_test = order >= len(train)
        self.user = draw_weighted(rng, users.activity, len(order))
        self.seconds = draw_seconds(rng, np.where(self.is_test, days, rng.integers(days, size=len(order))))

        # Some users search twice in one second.
        copies, originals = rng.permutation(np.flatnonzero(~self.is_test))[: len(train) // 50 * 2].reshape(2, -1)
        self.user[copies], self.seconds[copies] = self.user[originals], self.seconds[originals]

        self.parent = users.draw_interests(rng, self.user)  # The searched parent category.
        self.ad = _draw_page_ads(rng, ads, self.parent)  # [pages, positions]


def draw_seconds(rng: np.random.Generator, day: np.ndarray) -> np.ndarray:
    """Draw a time within each `day`, in seconds since the start of day 0."""
    hour = draw_weighted(rng, _HOURLY_WEIGHTS, len(day))
    return day * SECONDS_PER_DAY + hour * 3_600 + rng.integers(3_600, size=len(day))


def _draw_filled_slots(rng: np.random.Generator, row_count: int) -> np.ndarray:
    """Draw a [pages, positions] mask of the positions with an ad, with exactly `row_count` true values."""
    is_filled = rng.random((row_count // 3 + 100, len(POSITIONS))) < _FILL_PROBABILITIES
    is_filled &= is_filled.cumsum().reshape(is_filled.shape) <= row_count
    return is_filled[is_filled[:, 0]]


def _draw_page_ads(rng: np.random.Generator, ads: Ads, searched_parent: np.ndarray) -> np.ndarray:
    """Draw [pages, positions] ad indices, distinct within each page."""
    count = len(searched_parent)
    ad_indices = np.full((len(POSITIONS), count), -1)
    for slot, is_context in enumerate(IS_CONTEXT):
        matches_search = rng.random(count) < (0.5 if is_context else 0.8)
        parent = np.where(matches_search, searched_parent, draw_zipf(rng, PARENT_COUNT, count))
        ad = ads.draw_ads(rng, parent, is_context)
        start, pool_size = ads.get_index_range(is_context)
        while (is_duplicate := (ad_indices[:slot] == ad).any(axis=0)).any():
            ad[is_duplicate] = start + (ad[is_duplicate] - start + PARENT_COUNT) % pool_size
        ad_indices[slot] = ad
    return ad_indices.T
