"""Files in the format of Zhihu's 2019 expert-finding data: will a member accept an invitation to answer a question?"""

import os
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ctr_models.common.files import normalize_location
from ctr_models.common.progress import report_progress
from ctr_models.common.ragged import compute_offsets
from jobs.samples.generation import (
    IndependentLabelSampler,
    SampleSummary,
    draw_weighted,
    draw_zipf,
    get_block_sizes,
    permute_ids,
    validate_settings,
)
from jobs.samples.strings import ColumnValues, concat_strings, join_lists, keep_where, take_strings
from jobs.samples.writer import SampleWriter, open_sample_writer

BLOCK_ROWS = 200_000
FIRST_HOUR = 3838 * 24
INVITATIONS_FILE, QUESTIONS_FILE, MEMBERS_FILE, ANSWERS_FILE = (
    f"{name}_info_0926.txt" for name in ("invite", "question", "member", "answer")
)
VECTORS_FILE = "word_vectors_64d.txt"

_MAX_ENTITIES = 1_900_000
_WORD_COUNT, _CHARACTER_COUNT, _MAIN_TOPIC_COUNT = 5_000, 3_000, 24
_VISIT_FREQUENCY_EFFECTS = {"daily": 0.5, "weekly": 0.1, "monthly": -0.4, "new": 0.3, "unknown": -0.2}
_PROFILE_CARDINALITIES = {"MD": 2_561, "BR": 291, "PV": 428, "CT": 1_556, "PF": 2}
_SALTS = {"Q": 0x51ED270B, "M": 0x2545F491, "A": 0x7F4A7C15}


def write_zhihu(
    folder: str | os.PathLike[str], rows: int, seed: int = 0, ctr: float = 0.177, days: int = 30
) -> SampleSummary:
    """Write the five files to the directory `folder`, with `rows` invitations.

    One invitation in a hundred is a duplicate, which the summary's `labelled_rows`, `ctr` and AUC exclude.
    """
    validate_settings(rows, seed, ctr, days)
    location, rng = normalize_location(folder), np.random.default_rng(seed)
    end_hour = FIRST_HOUR + 24 * days
    label_sampler = IndependentLabelSampler(rng, ctr)
    patterns = [f"{name}*" for name in (INVITATIONS_FILE, QUESTIONS_FILE, MEMBERS_FILE, ANSWERS_FILE, VECTORS_FILE)]
    with (
        open_sample_writer(location, "zhihu", patterns, header=False) as writer,
        report_progress(f"Generating {rows:,} Zhihu rows", rows) as advance,
    ):
        word_appeal = _write_vectors(writer, rng)
        questions = _write_questions(writer, rng, min(_MAX_ENTITIES, 20 + rows // 6), end_hour, word_appeal)
        members = _write_members(writer, rng, min(_MAX_ENTITIES, 20 + rows // 12))
        answer_writer = _AnswerWriter(writer, rng)
        for row_count in get_block_sizes(rows, BLOCK_ROWS):
            unique_count = row_count - row_count // 100
            question, member, hour, effects = _draw_invitations(rng, questions, members, unique_count, end_hour)
            is_accepted = label_sampler.draw_labels(effects)
            columns = (
                _format_ids("Q", question),
                _format_ids("M", member),
                _format_times(hour),
                is_accepted.astype(np.int8),
            )
            row_indices = rng.permutation(row_count) % unique_count  # Repeats some rows.
            writer.append_rows(INVITATIONS_FILE, _name_by_position(*(column.take(row_indices) for column in columns)))

            delay = rng.exponential(6, is_accepted.sum()).astype(np.int64)
            answer_writer.write_answers(question[is_accepted], member[is_accepted], hour[is_accepted] + delay)
            answer_writer.write_answers(*_draw_uninvited_answers(rng, questions, members, 1 + row_count // 3, end_hour))
            advance(row_count)
    return label_sampler.histogram.summarize(location, rows)


@dataclass(frozen=True)
class _Questions:
    hour: np.ndarray
    topic: np.ndarray
    title_appeal: np.ndarray
    popularity: np.ndarray


@dataclass(frozen=True)
class _Members:
    topic: np.ndarray
    answer_bias: np.ndarray  # Latent: observable only through earlier answers and invitations.
    profile_effect: np.ndarray
    popularity: np.ndarray


def _draw_invitations(
    rng: np.random.Generator, questions: _Questions, members: _Members, count: int, end_hour: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return each invitation's question, member, hour and logit without the intercept."""
    question, member = draw_weighted(rng, questions.popularity, count), draw_weighted(rng, members.popularity, count)
    created = questions.hour[question]
    start = np.maximum(created, FIRST_HOUR)
    delay = rng.exponential(np.where(created < FIRST_HOUR, 10_000, 30)).astype(np.int64)
    hour = start + delay % (end_hour - start)
    effects = (
        0.8 * questions.title_appeal[question]
        + 0.7 * members.answer_bias[member]
        + members.profile_effect[member]
        + 1.2 * (members.topic[member] == questions.topic[question])
        - 0.12 * np.log1p(hour - created)
    )
    return question, member, hour, effects


def _draw_uninvited_answers(
    rng: np.random.Generator, questions: _Questions, members: _Members, count: int, end_hour: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return (question, member, hour), from a month before the first invitation. A higher `answer_bias` adds more."""
    question = rng.integers(len(questions.hour), size=count)
    hour = rng.integers(np.maximum(questions.hour[question], FIRST_HOUR - 24 * 31), end_hour)
    return question, draw_weighted(rng, np.exp(members.answer_bias), count), hour


def _write_vectors(writer: SampleWriter, rng: np.random.Generator) -> np.ndarray:
    """Return each word's appeal: a projection of its vector, so that pretrained vectors help with rare words."""
    vectors = rng.standard_normal((_WORD_COUNT, 64)).round(4)
    direction = rng.standard_normal(64)
    values = join_lists(vectors.ravel(), np.full(_WORD_COUNT, 64), " ")
    writer.append_rows(VECTORS_FILE, _name_by_position(concat_strings("W", np.arange(_WORD_COUNT) + 1), values))
    return vectors @ direction / np.linalg.norm(direction)


def _write_questions(
    writer: SampleWriter, rng: np.random.Generator, count: int, end_hour: int, word_appeal: np.ndarray
) -> _Questions:
    hour = np.where(
        rng.random(count) < 0.7, rng.integers(FIRST_HOUR, end_hour, count), rng.integers(753 * 24, FIRST_HOUR, count)
    )
    topic = np.where(rng.random(count) < 0.002, -2, draw_zipf(rng, _MAIN_TOPIC_COUNT, count))
    appeal = np.empty(count)
    for indices in _split_indices(count):
        lengths = 1 + rng.negative_binomial(8, 0.584, len(indices)).clip(max=37)
        words = draw_zipf(rng, _WORD_COUNT, lengths.sum())
        appeal[indices] = np.add.reduceat(word_appeal[words], compute_offsets(lengths)[:-1]) / np.sqrt(lengths)
        description_lengths = (1 + rng.poisson(10, len(indices))) * (rng.random(len(indices)) > 0.518)
        columns = (
            _format_ids("Q", indices),
            _format_times(hour[indices]),
            _draw_token_lists(rng, "SW", _CHARACTER_COUNT, 2 * lengths),
            _format_lists(concat_strings("W", words + 1), lengths),
            _draw_token_lists(rng, "SW", _CHARACTER_COUNT, 2 * description_lengths),
            _draw_token_lists(rng, "W", _WORD_COUNT, description_lengths),
            _format_lists(*_draw_topics(rng, topic[indices], 1.75)),
        )
        writer.append_rows(QUESTIONS_FILE, _name_by_position(*columns))
    return _Questions(hour, topic, appeal, rng.lognormal(size=count))


def _write_members(writer: SampleWriter, rng: np.random.Generator, count: int) -> _Members:
    topic = np.where(rng.random(count) < 0.236, -1, draw_zipf(rng, _MAIN_TOPIC_COUNT, count))
    frequency = draw_zipf(rng, len(_VISIT_FREQUENCY_EFFECTS), count)
    reputation = rng.standard_normal(count)
    for indices in _split_indices(count):
        row_count = len(indices)
        interests, lengths = _draw_topics(rng, np.where(rng.random(row_count) < 0.045, -1, topic[indices]), 5)
        weights = keep_where(
            rng.random(len(interests)) > 0.005, rng.lognormal(0.3, 0.4, len(interests)).round(7), "Infinity"
        )
        columns = (
            _format_ids("M", indices),
            take_strings(["unknown", "male", "female"], draw_weighted(rng, np.array([0.64, 0.2, 0.16]), row_count)),
            *(pa.repeat(constant, row_count) for constant in ("-1", "0.0", "0.0", "unknown", "unknown")),
            take_strings(list(_VISIT_FREQUENCY_EFFECTS), frequency[indices]),
            *(_draw_flags(rng, rate, row_count) for rate in (0.4, 0.5, 0.03, 0.1, 0.05)),
            *(
                concat_strings(prefix, permute_ids(draw_zipf(rng, cardinality, row_count), 7) % 900_000 + 100_000)
                for prefix, cardinality in _PROFILE_CARDINALITIES.items()
            ),
            np.clip(300 * np.exp(0.3 * reputation[indices]), 95, 890).astype(np.int64),
            _format_lists(*_draw_topics(rng, topic[indices], 8, max_length=100)),
            _format_lists(concat_strings(interests, ":", weights), lengths),
        )
        writer.append_rows(MEMBERS_FILE, _name_by_position(*columns))
    profile_effect = np.array(list(_VISIT_FREQUENCY_EFFECTS.values()))[frequency] + 0.3 * reputation
    return _Members(topic, rng.standard_normal(count), profile_effect, rng.lognormal(size=count))


class _AnswerWriter:
    def __init__(self, writer: SampleWriter, rng: np.random.Generator) -> None:
        self._writer, self._rng = writer, rng
        self._answer_count = 0

    def write_answers(self, question: np.ndarray, member: np.ndarray, hour: np.ndarray) -> None:
        rng, row_count = self._rng, len(question)
        lengths = rng.poisson(8, row_count) * (rng.random(row_count) > 0.02)
        upvotes = np.floor(rng.pareto(1.2, row_count).clip(max=1e5))
        columns = (
            _format_ids("A", self._answer_count + np.arange(row_count)),
            _format_ids("Q", question),
            _format_ids("M", member),
            _format_times(hour),
            _draw_token_lists(rng, "SW", _CHARACTER_COUNT, 2 * lengths),
            _draw_token_lists(rng, "W", _WORD_COUNT, lengths),
            *(_draw_flags(rng, rate, row_count) for rate in (0.002, 0.001, 0.001, 0.08, 0.003)),
            2 * lengths,
            upvotes.astype(np.int64),
            *(rng.poisson(rate * upvotes) for rate in (0.05, 0.2, 0.3, 0.15, 0.002, 0.02, 0.05)),
        )
        self._writer.append_rows(ANSWERS_FILE, _name_by_position(*columns))
        self._answer_count += row_count


def _split_indices(count: int) -> list[np.ndarray]:
    return np.array_split(np.arange(count), 1 + count // BLOCK_ROWS)


def _name_by_position(*columns: ColumnValues) -> dict[str, ColumnValues]:
    return {str(index): column for index, column in enumerate(columns)}


def _format_ids(prefix: str, values: np.ndarray) -> pa.Array:
    return concat_strings(prefix, permute_ids(values, _SALTS[prefix]))


def _format_times(hour: np.ndarray) -> pa.Array:
    return concat_strings("D", hour // 24, "-H", hour % 24)


def _draw_flags(rng: np.random.Generator, rate: float, row_count: int) -> np.ndarray:
    return (rng.random(row_count) < rate).astype(np.int8)


def _format_lists(items: pa.Array, lengths: np.ndarray) -> pa.Array:
    return keep_where(lengths > 0, join_lists(items, lengths, ","), "-1")


def _draw_token_lists(rng: np.random.Generator, prefix: str, cardinality: int, lengths: np.ndarray) -> pa.Array:
    return _format_lists(concat_strings(prefix, draw_zipf(rng, cardinality, lengths.sum()) + 1), lengths)


def _draw_topics(
    rng: np.random.Generator, main_topic: np.ndarray, mean_extra_count: float, max_length: int = 10
) -> tuple[pa.Array, np.ndarray]:
    """Return flat topic lists and their lengths: the main topic, then rarer ones. A negative topic gives no list."""
    lengths = np.minimum(1 + rng.poisson(mean_extra_count, len(main_topic)), max_length) * (main_topic >= 0)
    # Positive increments keep the topics of a list distinct.
    steps = (1 + draw_zipf(rng, 200, lengths.sum())).cumsum()
    list_starts = compute_offsets(lengths)[:-1][main_topic >= 0]
    topics = _MAIN_TOPIC_COUNT + steps - np.repeat(steps[list_starts], lengths[main_topic >= 0])
    topics[list_starts] = main_topic[main_topic >= 0]
    return concat_strings("T", topics + 1), lengths
