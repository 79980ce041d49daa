"""The ground-truth click model. docs/samples.md lists its terms."""

from itertools import pairwise, starmap

import numpy as np
from scipy.special import logit

from ctr_models.common.ragged import compute_offsets
from jobs.samples.avito.catalog import Ads
from jobs.samples.avito.pages import IS_CONTEXT, OS_COUNT, SECONDS_PER_DAY, Pages, Users
from jobs.samples.avito.vocabulary import PARENT_COUNT

_DAILY_DECAY = 0.92


def draw_os_category_effects(rng: np.random.Generator) -> np.ndarray:
    """Draw an interaction effect for each [operating system, parent category], centered to have no main effects."""
    signs = rng.choice([-1.0, 1.0], (OS_COUNT, PARENT_COUNT))
    return signs - signs.mean(axis=0) - signs.mean(axis=1, keepdims=True) + signs.mean()


class ClickSimulation:
    """The labelled rows of a block of users, sorted by day."""

    def __init__(
        self, rng: np.random.Generator, pages: Pages, users: Users, ads: Ads, os_category_effects: np.ndarray
    ) -> None:
        page, slot = np.nonzero(pages.is_shown & IS_CONTEXT & ~pages.is_test[:, None])
        day = (pages.seconds[page] // SECONDS_PER_DAY).astype(np.int16)
        order = np.argsort(day, kind="stable")
        self.page, self.slot = page, slot = page[order], slot[order]
        ad = pages.ad[page, slot]
        self.user, self.parent = user, parent = pages.user[page], ad % PARENT_COUNT

        def get_ad_and_neighbor_values(ad_values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            """Return each row's value, and the mean over the other ads on its page (0 if there are none)."""
            values = ad_values[pages.ad] * pages.is_shown
            row_values = values[page, slot]
            neighbor_counts = np.maximum(1, pages.is_shown.sum(axis=1)[page] - 1)
            return row_values, (values.sum(axis=1)[page] - row_values) / neighbor_counts

        appeal, neighbor_appeal = get_ad_and_neighbor_values(ads.appeal)
        relative_price, neighbor_price = get_ad_and_neighbor_values(ads.relative_price)
        main_effects = 0.3 * ads.quality[ad] + 0.25 * users.click_bias[user] + 0.5 * (slot == 0) + 0.6 * appeal
        interactions = (
            0.5 * os_category_effects[users.os_index[user], parent]
            + 0.7 * (parent == pages.parent[page])
            + 0.4 * relative_price * np.where(users.is_logged_on[user], 1, -1)
            + 0.3 * (users.interests[user] == parent[:, None]).any(axis=1)
        )
        page_effects = -1.4 * neighbor_appeal + 0.5 * neighbor_price
        self.static_logits = main_effects + interactions + page_effects  # The terms that do not depend on history.
        self.satisfaction = ads.satisfaction[ad]
        self.threshold = logit(rng.random(len(page)))  # A row is clicked if its logit exceeds this logistic noise.
        self.day_starts = compute_offsets(np.bincount(day))

    def compute_logits(self, intercept: float) -> np.ndarray:
        """Simulate the days in order. A user's clicks and skips affect their logits from the next day on."""
        logits = self.static_logits + intercept
        user_count = self.user.max() + 1
        clicks, skips = np.zeros((2, user_count, PARENT_COUNT))
        user_satisfaction = np.zeros(user_count)
        for today in starmap(slice, pairwise(self.day_starts)):
            user, parent = self.user[today], self.parent[today]
            total_clicks, total_skips = clicks.sum(axis=1)[user] + 0.3, skips.sum(axis=1)[user] + 2
            affinity = (clicks[user, parent] - 0.2 * (total_clicks - 0.3)) / total_clicks
            fatigue = (skips[user, parent] - 0.2 * (total_skips - 2)) / total_skips
            logits[today] += 2.6 * affinity - 2.2 * fatigue + 2.6 * user_satisfaction[user] / total_clicks

            is_clicked = logits[today] > self.threshold[today]
            np.add.at(clicks, (user[is_clicked], parent[is_clicked]), 1.0)
            np.add.at(skips, (user[~is_clicked], parent[~is_clicked]), 1.0)
            user_satisfaction += np.bincount(user, is_clicked * self.satisfaction[today], user_count)
            for counts in (clicks, skips, user_satisfaction):
                counts *= _DAILY_DECAY
        return logits


def draw_hist_ctr(rng: np.random.Generator, ads: Ads, ad: np.ndarray, ctr: float) -> np.ndarray:
    """Draw a noisy CTR estimate from the ad alone. It is biased upward like the real HistCTR, and uses no label."""
    log_ratio = 0.3 * ads.quality[ad] + 0.3 * ads.appeal[ad] + 0.6 * rng.standard_normal(len(ad))
    return np.clip(1.3 * ctr * np.exp(log_ratio), 0.00001, 0.999999)
