import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

from jobs.samples import zhihu
from tests.jobs.samples.helpers import compute_reference_auc, read_tsv

WORDS, CHARACTERS, TOPICS = (rf"(-1|{prefix}\d+(,{prefix}\d+)*)" for prefix in ("W", "SW", "T"))
TIME, INTEREST = r"D\d+-H(\d|1\d|2[0-3])", r"T\d+:([\d.]+|Infinity)"
LINE_PATTERNS = {
    "invite_info_0926.txt": rf"Q\d+\tM\d+\t{TIME}\t[01]",
    "question_info_0926.txt": rf"Q\d+\t{TIME}(\t{CHARACTERS}\t{WORDS}){{2}}\t{TOPICS}",
    "member_info_0926.txt": rf"M\d+\t\w+\t-1\t0.0\t0.0\tunknown\tunknown\t\w+(\t[01]){{5}}(\t[A-Z]{{2}}\d{{6}}){{5}}"
    rf"\t\d+\t{TOPICS}\t(-1|{INTEREST}(,{INTEREST}){{0,9}})",
    "answer_info_0926.txt": rf"A\d+\tQ\d+\tM\d+\t{TIME}\t{CHARACTERS}\t{WORDS}(\t[01]){{5}}(\t\d+){{9}}",
    "word_vectors_64d.txt": r"W\d+\t\S+( \S+){63}",
}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("zhihu")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(zhihu, "BLOCK_ROWS", 3_000)
        zhihu.write_zhihu(directory, 20_000)
    return directory


def read_columns(path, column_count, **column_indices):
    table = read_tsv(path, range(column_count))
    table = pd.DataFrame({name: table[index] for name, index in column_indices.items()})
    for name in {"hour", "created", "answered"} & set(column_indices):
        table[name] = table[name].str.extract(r"D(\d+)-H(\d+)").astype(int) @ np.array([24, 1])
    return table


@pytest.fixture(scope="module")
def invitations(directory):
    rows = read_columns(directory / "invite_info_0926.txt", 4, question=0, member=1, hour=2, label=3).astype(
        {"label": int}
    )
    questions = read_columns(directory / "question_info_0926.txt", 7, question=0, created=1, title=3, topics=6)
    members = read_columns(directory / "member_info_0926.txt", 21, member=0, followed=19)
    return rows.merge(questions, on="question", validate="m:1").merge(members, on="member", validate="m:1")


@pytest.mark.parametrize("name", LINE_PATTERNS)
def test_every_line_matches_the_real_format(directory, name):
    assert pd.Series((directory / name).read_text().splitlines()).str.fullmatch(LINE_PATTERNS[name]).all()


def test_invitations_match_the_real_statistics_and_anomalies(directory, invitations):
    assert len(invitations) == 20_000
    assert invitations.label.mean() == pytest.approx(0.177, abs=0.02)
    assert set(invitations.hour // 24) == set(range(3838, 3868))
    assert (invitations.created <= invitations.hour).all()
    assert 150 < invitations.duplicated().sum() < 400
    assert (invitations.followed == "-1").mean() == pytest.approx(0.236, abs=0.06)
    assert ":Infinity" in (directory / "member_info_0926.txt").read_text()


def test_accepted_invitations_are_answered_and_earlier_answers_predict_the_label(directory, invitations):
    answers = read_columns(directory / "answer_info_0926.txt", 20, answer=0, question=1, member=2, answered=3)
    assert answers.answer.is_unique
    latest = answers.groupby(["question", "member"]).answered.max()
    accepted = invitations[invitations.label == 1].join(latest, on=["question", "member"])
    assert (accepted.answered >= accepted.hour).all()
    earlier_answer_counts = answers[answers.answered < 3838 * 24].member.value_counts()
    assert compute_reference_auc(invitations.label, invitations.member.map(earlier_answer_counts).fillna(0)) > 0.55


def test_a_shared_topic_raises_the_acceptance_rate(invitations):
    pairs = zip(invitations.topics, invitations.followed, strict=True)
    shares_topic = pd.Series(
        [bool(set(topics.split(",")) & set(followed.split(",")) - {"-1"}) for topics, followed in pairs]
    )
    assert invitations.label[shares_topic].mean() > 1.3 * invitations.label[~shares_topic].mean()


def test_title_vectors_predict_the_label_of_unseen_questions(directory, invitations):
    lines = (line.split("\t") for line in (directory / "word_vectors_64d.txt").read_text().splitlines())
    vectors = {word: np.array(numbers.split(), float) for word, numbers in lines}
    titles = {title: np.mean([vectors[word] for word in title.split(",")], axis=0) for title in set(invitations.title)}
    inputs = np.stack(list(invitations.title.map(titles)))
    is_training = invitations.question.str[-1] < "5"
    model = LogisticRegression().fit(inputs[is_training], invitations.label[is_training])
    assert (
        compute_reference_auc(
            invitations.label[~is_training].reset_index(drop=True),
            pd.Series(model.decision_function(inputs[~is_training])),
        )
        > 0.62
    )
