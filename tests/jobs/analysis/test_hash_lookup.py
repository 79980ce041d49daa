import pyarrow as pa
import pytest

from jobs.analysis.hash_lookup import ReverseHashLookup
from schemas.features import CategoryFeature, TagsFeature, TextFeature
from tests.tables import hash_text, make_spec


@pytest.mark.parametrize(
    ("feature", "raw_values", "expected"),
    [
        (CategoryFeature(category="source"), [1e7, None, 0.5], ["0.5", "10000000", "7"]),
        (TagsFeature(tags="source", separator="|"), ["a, b | C", None], ["C", "a, b"]),
        (TagsFeature(tags="source"), [["a,b", None], None], ["a,b"]),
        (TextFeature(text="source"), ["Red_lamp 日本", None], ["lamp", "red", "本"]),
        (TextFeature(text="source"), [["New York"], []], ["new york"]),
    ],
)
def test_raw_values_are_recovered_from_their_hashes(monkeypatch, feature, raw_values, expected):
    monkeypatch.setattr(ReverseHashLookup, "_iter_raw_values", lambda *_: [pa.array(raw_values)])
    lookup = ReverseHashLookup(make_spec().model_copy(update={"features": {"name": feature}}), store=None)
    values = lookup.find_values("name", [*map(hash_text, expected), -1])
    assert list(values.values()) == [*expected, "#ffffffffffffffff"]
