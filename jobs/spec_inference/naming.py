"""Heuristics on column and table names, and the generation of unique names."""

import re
from collections.abc import Collection, Iterable

_ID_WORDS = {"id", "ids", "uid", "uuid", "guid", "key", "code", "hash", "sku", "zip", "postcode", "ip", "type"}
_NON_ID_WORDS = {"bid", "paid", "valid", "invalid", "android", "grid", "hybrid", "prepaid", "mid"}
_TIME_WORDS = {"time", "timestamp", "ts", "date", "datetime", "dt", "at", "epoch", "hour", "day", "when", "from"}
_STOP_WORDS = {"dim", "info", "table", "is", "was", "has"}

# The keywords of each role, in descending order of likelihood.
USER_KEYWORDS = [
    "user", "uid", "member", "customer", "visitor", "viewer", "reader", "shopper", "cookie", "account", "client",
]  # fmt: skip
ITEM_KEYWORDS = [
    "item", "ad", "article", "product", "creative", "banner", "listing", "sku", "offer", "video", "news", "doc",
    "adgroup", "content", "story", "job", "movie", "track", "candidate",
]  # fmt: skip
PAGE_KEYWORDS = [
    "page", "pageview", "request", "req", "search", "slate", "impression", "imp", "auction", "query", "view",
    "display", "list", "session",
]  # fmt: skip
POSITION_KEYWORDS = ["position", "pos", "rank", "slot"]
LABEL_KEYWORDS = ["label", "click", "clicked", "isclick", "target", "y", "tapped", "clicks", "labels"]
VALID_FROM_KEYWORDS = ["valid", "effective", "snapshot", "since", "updated", "asof"]


def split_words(name: str) -> list[str]:
    """Split a name into lower-case words: `AdID`, `ad_id` and `Ad Id` all become ["ad", "id"]."""
    spaced_name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", " ", name)
    return re.findall(r"[^\W_]+", spaced_name.lower()) or [""]


def get_stem(name: str) -> str:
    """Return the entity that a table or id column is named after: `user` for `users`, `user_id` and `userid`."""
    words = [word for word in split_words(name) if word not in _STOP_WORDS]
    entity = re.sub(r"(?<=..)(uuid|guid|ids?|key|code|hash)$", "", "".join(words)) or name
    for plural_suffix, singular_suffix in ((r"(?<=ch|sh|ss)es$", ""), (r"ies$", "y"), (r"(?<=[^s])s$", "")):
        entity = re.sub(plural_suffix, singular_suffix, entity)
    return entity


def is_id_name(name: str) -> bool:
    last_word = split_words(name)[-1]
    return last_word in _ID_WORDS or (last_word.endswith("id") and last_word not in _NON_ID_WORDS)


def is_time_name(name: str) -> bool:
    return any(word in _TIME_WORDS or word.endswith(("time", "date", "stamp")) for word in split_words(name))


def contains_keyword(name: str, keywords: Collection[str]) -> bool:
    return any(word in keywords for word in split_words(name))


def match_keywords(names: Iterable[str], keywords: list[str]) -> list[str]:
    """Return the names whose stem equals the stem of a keyword, in the order of `keywords`.

    A nested field such as `slate.item` also matches by its last component.
    """
    keyword_stems = [get_stem(keyword) for keyword in keywords]
    stems = {name: get_stem(name if get_stem(name) in keyword_stems else name.rpartition(".")[2]) for name in names}
    matches = [name for name, stem in stems.items() if stem in keyword_stems]
    return sorted(matches, key=lambda name: keyword_stems.index(stems[name]))


def make_unique_name(preferred_name: str, used_names: Collection[str], suffixes: Collection[str] = ("",)) -> str:
    """Convert `preferred_name` to a snake-case identifier, and append a number if necessary to make it unique.

    The result is not in `used_names` with any of `suffixes` appended. The comparison is case-insensitive.
    """
    base_name = "_".join(split_words(preferred_name))
    base_name = base_name if re.match(r"[^\W\d_]", base_name) else f"c{base_name}"
    lowercase_names = {name.lower() for name in used_names}
    candidates = (
        base_name if number == 1 else f"{base_name}_{number}" for number in range(1, len(lowercase_names) + 2)
    )
    return next(name for name in candidates if not any(name + suffix in lowercase_names for suffix in suffixes))


def quote_identifier(name: str) -> str:
    """Quote a column name for a Spark SQL expression."""
    return "`" + name.replace("`", "``") + "`"
