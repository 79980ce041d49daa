"""One block's rows of the growing tables: the streams, searches, users and visits."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jobs.samples.avito import vocabulary
from jobs.samples.avito.catalog import CATEGORY_COUNT, CATEGORY_IDS, LOCATION_COUNT, LOCATION_IDS, Ads, draw_nouns
from jobs.samples.avito.click_model import draw_hist_ctr
from jobs.samples.avito.pages import IS_CONTEXT, POSITIONS, Pages, Users, draw_seconds
from jobs.samples.avito.vocabulary import CATEGORIES_PER_PARENT
from jobs.samples.generation import draw_weighted, draw_zipf
from jobs.samples.strings import ColumnValues, concat_strings, keep_where, take_strings, to_strings

FIRST_DAY = np.datetime64("2015-04-25")


def _format_timestamps(seconds: np.ndarray) -> pa.Array:
    return concat_strings(FIRST_DAY + seconds.astype("timedelta64[s]"), ".0")


def draw_stream_columns(
    rng: np.random.Generator, pages: Pages, ads: Ads, search_ids: np.ndarray, is_clicked: np.ndarray, ctr: float
) -> tuple[dict[str, ColumnValues], np.ndarray]:
    """Return the columns and each row's page index. The rows of a search are adjacent, in random order."""
    slots = rng.permuted(np.broadcast_to(np.arange(len(POSITIONS)), pages.is_shown.shape), axis=1)
    page, column_index = np.nonzero(np.take_along_axis(pages.is_shown, slots, axis=1))
    slot = slots[page, column_index]
    ad, is_context = pages.ad[page, slot], IS_CONTEXT[slot]
    millionths = np.round(draw_hist_ctr(rng, ads, ad, ctr) * 1e6).astype(np.int32)
    columns = {
        "SearchID": search_ids[page],
        "AdID": ads.ids[ad],
        "Position": POSITIONS[slot],
        "ObjectType": np.where(is_context, 3, 1 + (rng.random(len(page)) < 0.07)),
        "HistCTR": keep_where(is_context, concat_strings("0.", pc.ascii_lpad(to_strings(millionths), 6, "0"))),
        "IsClick": pa.array(is_clicked[page, slot].astype(np.int8), mask=~is_context),
    }
    return columns, page


def draw_search_columns(
    rng: np.random.Generator, pages: Pages, users: Users, search_ids: np.ndarray
) -> dict[str, ColumnValues]:
    count = len(search_ids)
    category = pages.parent * CATEGORIES_PER_PARENT + draw_zipf(rng, CATEGORIES_PER_PARENT, count, 1)
    # 4% of searches are in the root category, 16% in a parent category and the rest in a subcategory.
    scope_draw = rng.random(count)
    searched_category = np.select(
        [scope_draw < 0.04, scope_draw < 0.2], [len(CATEGORY_IDS) - 1, CATEGORY_COUNT + pages.parent], category
    )
    location = np.where(rng.random(count) < 0.9, users.location[pages.user], draw_zipf(rng, LOCATION_COUNT, count))
    noun = draw_nouns(rng, category)
    brand = keep_where(
        rng.random(count) < 0.4,
        concat_strings(" ", take_strings(vocabulary.BRANDS, draw_zipf(rng, len(vocabulary.BRANDS), count))),
    )
    extra_param = take_strings(vocabulary.SEARCH_PARAMS, draw_zipf(rng, len(vocabulary.SEARCH_PARAMS), count, 1))
    return {
        "SearchID": search_ids,
        "SearchDate": _format_timestamps(pages.seconds),
        "IPID": users.draw_ip_ids(rng, pages.user),
        "UserID": users.ids[pages.user],
        "IsUserLoggedOn": users.is_logged_on[pages.user].astype(np.int8),
        "SearchQuery": keep_where(rng.random(count) < 0.135, pc.utf8_lower(concat_strings(noun, brand))),
        "LocationID": LOCATION_IDS[location],
        "CategoryID": CATEGORY_IDS[searched_category],
        "SearchParams": keep_where(rng.random(count) < 0.4, concat_strings("{175:'", noun, "'", extra_param, "}")),
    }


def draw_user_columns(rng: np.random.Generator, users: Users) -> dict[str, ColumnValues]:
    user_indices = np.argsort(users.ids)[rng.random(len(users.ids)) > 0.013]
    count, os_index = len(user_indices), users.os_index[user_indices]
    family = draw_zipf(rng, 20, count, 1)
    return {
        "UserID": users.ids[user_indices],
        "UserAgentID": (os_index * 20 + family) * 100 + draw_zipf(rng, 100, count, 0.3) + 1,
        "UserAgentOSID": 3 * os_index + 20,
        "UserDeviceID": np.where(rng.random(count) < 0.87, 2014, draw_zipf(rng, 4_200, count) + 1),
        "UserAgentFamilyID": 4 * family + 9,
    }


def draw_visit_columns(
    rng: np.random.Generator, users: Users, ads: Ads, count: int, days: int
) -> tuple[dict[str, ColumnValues], np.ndarray]:
    """Return the columns and each row's time in seconds. One user in ten has no visits."""
    has_visits = np.arange(len(users.ids)) % 10 != 9
    user = draw_weighted(rng, users.activity * has_visits, count)
    seconds = np.sort(draw_seconds(rng, rng.integers(days, size=count)))
    columns = {
        "UserID": users.ids[user],
        "IPID": users.draw_ip_ids(rng, user),
        "AdID": ads.ids[ads.draw_ads(rng, users.draw_interests(rng, user), is_context=False)],
        "ViewDate": _format_timestamps(seconds),
    }
    return columns, seconds
