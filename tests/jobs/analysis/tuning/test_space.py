import pytest

from ctr_models.classic import blend, default_members
from ctr_models.models import ALL_MODEL_NAMES
from jobs.analysis.tuning.records import TrialRecord
from jobs.analysis.tuning.search import should_prune, suggest_parameters
from jobs.analysis.tuning.settings import apply_settings, expand_members, get_settings, validate_space
from jobs.analysis.tuning.space import SearchGroup, build_search_groups, parse_space
from schemas.errors import UserError
from tests.runs import make_job
from tests.tables import make_spec, make_table


@pytest.mark.parametrize("name", [name for name in ALL_MODEL_NAMES if name != "blend"])
def test_default_space_is_valid_for_its_model(name):
    spec = make_spec(model={"name": name})
    [group] = build_search_groups(spec, {})
    assert build_search_groups(spec, group.space) == [group]
    validate_space(spec, get_settings(spec), [group])


@pytest.mark.parametrize("train", [{}, {"learning_rate": 0.005, "patience": 2}])
def test_expanded_members_keep_the_settings_of_the_default_blend(tmp_path, monkeypatch, train):
    monkeypatch.setattr(default_members, "_LARGE_ROW_COUNT", 1)
    job = make_job(make_table(tmp_path, 300), tmp_path).model_copy(update={"spec": make_spec(train=train)})
    settings = expand_members(job, build_search_groups(job.spec, {}))
    expanded_job = job.model_copy(update={"spec": apply_settings(job.spec, settings)})
    expected, actual = (blend.BlendBackend().make_child_jobs(each) for each in (job, expanded_job))
    assert [child.spec.model.model_dump() for child in actual] == [child.spec.model.model_dump() for child in expected]
    assert actual[1].spec.train.model_dump() == expected[1].spec.train.model_dump()
    assert "learning_rate" not in settings["train"]


def test_blend_keys_go_to_the_members_that_use_them():
    space = parse_space(["model.leaves=[4]", "train.decay=[1]", "model.members.2.size=[4]", "encoding.bins=[4]"])
    assert [(group.member, set(group.space)) for group in build_search_groups(make_spec(), space)] == [
        (0, {"encoding.bins"}),
        (1, {"model.members.1.leaves"}),
        (2, {"model.members.2.size", "model.members.2.train.decay"}),
    ]


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("model.leaves=4", "expected choices or a range"),
        ("model.leaves={low: 8, high: 4}", "must be less than"),
        ("model.l2={low: 0, high: 4, log: true}", "needs a positive"),
        ("model.leafs=[4]", "Did you mean 'model.leaves'"),
        ("model.leaves=[4, 1]", "1 is not valid"),
        ("train.epochs=[1]", "gbdt does not use it"),
        ("train.seed=[1]", "cannot be tuned"),
        ("split.method=[random]", "cannot be tuned"),
    ],
)
def test_invalid_space_is_rejected(assignment, message):
    spec = make_spec(model={"name": "gbdt"})
    with pytest.raises(UserError, match=message):
        validate_space(spec, get_settings(spec), build_search_groups(spec, parse_space([assignment])))


def test_sampler_approaches_the_minimum():
    group, trials = SearchGroup(0, parse_space(["x={low: 0.0, high: 1.0}"])), []
    for number in range(25):
        parameters = suggest_parameters(group, trials, seed=0)
        curves = {0: [(1, abs(parameters["x"] - 0.8))]}
        trials.append(TrialRecord(number=number, parameters=parameters, settings={}, member=0, curves=curves))
    assert sum(abs(trial.parameters["x"] - 0.8) < 0.15 for trial in trials[15:]) >= 6


def test_pruner_compares_with_the_median_at_the_same_progress():
    curves = [[(0.5, 0.7), (1, 0.6), (3, 0.1)], [(1, 0.5)], [(0.9, 0.4), (1.5, 0.9)]]
    assert should_prune([(2, 0.51)], curves)
    assert not should_prune([(1, 0.49), (2, 0.8)], curves)
    assert not should_prune([(0.95, 0.9)], curves)
    assert not should_prune([(2, 0.9)], curves[:2])
