import pytest

from ctr_models.classic.unused_settings import find_unused_settings
from tests.tables import make_spec

TREE_MEMBER = {"name": "gbdt", "train": {"epochs": 1, "patience": 1}}


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ({"name": "gbdt"}, ["encoding.bins", "train.learning_rate"]),
        ({"name": "lr-owlqn"}, ["train.learning_rate", "train.patience"]),
        ({"name": "gbdt-fm"}, []),
        ({"name": "deepfm"}, []),
        ({"name": "blend"}, []),
        ({"members": ["lr-owlqn", TREE_MEMBER]}, ["train.learning_rate", "model.members.2.train.epochs"]),
    ],
)
def test_settings_that_no_model_reads_are_listed(model, expected):
    spec = make_spec(model=model, train={"learning_rate": 0.1, "patience": 2}, encoding={"bins": 4, "min_count": 2})
    assert find_unused_settings(spec) == expected
