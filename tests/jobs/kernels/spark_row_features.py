"""The Spark SQL expressions that define the stored hashes of ids, words and tags."""

import re

import pyarrow as pa
from pyspark.sql import functions as F

_UNSPACED_SCRIPTS = r"\p{IsHan}\p{IsHiragana}\p{IsKatakana}\p{IsThai}\p{IsLao}\p{IsKhmer}\p{IsMyanmar}"
_LOW_RANGE, _HIGH_RANGE = r"[\x00-\u0dff]", r"[\u0e00-\x{10ffff}]"
_WORD_CHARACTER = r"[\p{L}\p{N}\p{M}]"
_WORD_PATTERN = (
    rf"(?:[{_LOW_RANGE}&&{_WORD_CHARACTER}]|[{_HIGH_RANGE}&&{_WORD_CHARACTER}&&[^{_UNSPACED_SCRIPTS}]])++"
    rf"|[{_HIGH_RANGE}&&[{_UNSPACED_SCRIPTS}]]"
)


def hash_string(value):
    return F.when(value.isNotNull(), F.xxhash64(value))


def to_id_strings(value, data_type):
    if pa.types.is_list(data_type):
        return F.transform(value, lambda element: to_id_strings(element, data_type.value_type))
    if pa.types.is_floating(data_type) or pa.types.is_decimal(data_type):
        integer = value.cast("long")
        return F.when(value == integer, integer.cast("string")).when(~F.isnan(value), value.cast("string"))
    return value.cast("string")


def hash_composite_key(strings, required_count):
    strings = [*strings[:required_count], *(F.coalesce(string, F.lit("")) for string in strings[required_count:])]
    terms = [term for string in strings for term in (F.lit("\x1f"), string)]
    return hash_string(F.concat(*terms[1:]))


def hash_words(value, data_type):
    if pa.types.is_list(data_type):
        return F.transform(F.array_compact(to_id_strings(value, data_type)), lambda word: F.xxhash64(F.lower(word)))
    words = F.regexp_extract_all(F.lower(value.cast("string")), F.lit(_WORD_PATTERN), 0)
    return F.transform(words, lambda word: F.xxhash64(word))


def compute_overlap(query, document):
    return F.try_divide(F.array_size(F.array_intersect(query, document)), F.array_size(F.array_distinct(query)))


def to_string_list(value, data_type, separator):
    if pa.types.is_list(data_type):
        return to_id_strings(value, data_type)
    return F.split(F.trim(to_id_strings(value, data_type)), rf"\s*{re.escape(separator)}\s*")


def hash_tags(tags, max_length):
    return F.transform(F.slice(F.filter(tags, lambda tag: tag != ""), 1, max_length), lambda tag: F.xxhash64(tag))


def parse_tag_weights(tags, weights, max_length):
    weights = F.coalesce(weights.cast("array<float>"), F.array().cast("array<float>"))
    pairs = F.zip_with(tags, weights, lambda tag, weight: F.struct(tag.alias("tag"), weight.alias("weight")))
    pairs = F.slice(F.filter(pairs, lambda pair: pair["tag"] != ""), 1, max_length)
    return F.transform(pairs, lambda pair: F.coalesce(pair["weight"], F.lit(1).cast("float")))


def describe_invalid_weights(tags, weights):
    """`zip_with` does not evaluate the weights of null tags, so they raise no error."""
    invalid_weights = F.filter(weights, lambda weight: (F.trim(weight) != "") & weight.cast("float").isNull())
    message = F.concat(F.lit("the weight '"), F.array_min(invalid_weights), F.lit("' is not a number"))
    return F.when(tags.isNotNull(), message)
