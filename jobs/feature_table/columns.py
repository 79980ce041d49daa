"""Names of the internal columns that pass from the input to the stages. None is written to the feature table.

schemas/reserved_names.py also lists them, so that a spec cannot use them.
"""

EVENT_TIME = "_at"  # The row's timestamp. `_time` is that of the first row of its page.
PARTITION_KEY = "_owner"  # A hash that sends all rows of a user, and thus of a page, to one partition.
POSITION = "_position"
IS_PREDICTION_ROW = "_target"  # Whether the row satisfies `impressions.predict`.
OUTCOME = "_outcome"  # 1, 0 or null. Unlike `label`, it is set by a click before the attribution window closes.
AVAILABLE_AT = "_known"  # The time at which the outcome became known.
JOIN_MISS_MASK = "_missed"  # Bit i is set if join i found no match.
IMPRESSION_KEY = "_impression_key"  # The hash of `impressions.key`.
IMPRESSION_CONTENT = "_impression_content"  # The hash of the user, item, page and position.
KEY_RANK = "_rank_of_key"  # Orders a partition's rows by `impressions.key`.
INPUT_INDEX = "_arrival"  # The row's index in its partition before sorting.
PAGE_INDEX = "_page_index"  # Numbers a partition's pages from 0.


def get_key_column(feature: str) -> str:
    """The column with the hash of an aggregate feature's key."""
    return f"_key_{feature}"


def get_group_column(feature: str) -> str:
    """The column with the hash of a feature's `prior_by` group."""
    return f"_group_{feature}"


def get_value_column(feature: str) -> str:
    """The column with the value that a logged row adds to a `sum`, `mean`, `min` or `max`."""
    return f"_value_{feature}"


def get_request_column(feature: str) -> str:
    """The column with the index of the row's lookup request, or -1 if the row has no key."""
    return f"_question_{feature}"
