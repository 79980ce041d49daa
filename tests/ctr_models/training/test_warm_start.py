import numpy as np
import pytest
import torch

from ctr_models.bundle import read_bundle_info
from ctr_models.encoding.encoder import FeatureEncoder
from schemas.errors import UserError
from tests.runs import MODEL_CONFIG, load_best_tensors, train_job
from tests.tables import make_hashes, make_rows, replace_columns, write_table

FIELD_TABLE_KEY = "fields/0000000000/rows"


@pytest.fixture(scope="module")
def base_job(table, tmp_path_factory):
    return train_job(table, tmp_path_factory.mktemp("base_job"))


def test_warm_start_keeps_weights_and_optimizer_state_and_adds_rows_for_new_ids(base_job, tmp_path):
    rows, items = make_rows(3000, seed=1)
    users = np.resize(make_hashes("newcomer", 30), 3000)
    table = write_table(tmp_path, replace_columns(rows, user=users, price=rows["price"].to_numpy() * 10), items)
    negligible_rates = {"learning_rate": 1e-12, "embedding_learning_rate": 1e-12}
    warm_job = train_job(table, tmp_path / "run", warm_start=base_job.output, train=negligible_rates)

    old_encoder, new_encoder = FeatureEncoder.load(base_job.output), FeatureEncoder.load(warm_job.output)
    old_vocabulary, old_row_count = old_encoder.vocabularies["user"], old_encoder.config.table_rows["fields"]
    assert new_encoder.config.numbers == old_encoder.config.numbers
    assert new_encoder.vocabularies["user"].lookup(old_vocabulary.keys).tolist() == old_vocabulary.values.tolist()
    assert sorted(new_encoder.vocabularies["user"].lookup(users[:30])) == list(range(old_row_count, old_row_count + 30))

    before, after, width = load_best_tensors(base_job), load_best_tensors(warm_job), MODEL_CONFIG["size"] + 1
    assert torch.equal(after[FIELD_TABLE_KEY][old_vocabulary.values], before[FIELD_TABLE_KEY][old_vocabulary.values])
    torch.testing.assert_close(after[FIELD_TABLE_KEY][:old_row_count, :width], before[FIELD_TABLE_KEY][:, :width])
    assert (after[FIELD_TABLE_KEY][:old_row_count, width:] >= before[FIELD_TABLE_KEY][:, width:]).all()
    for name in filter(lambda name: name.startswith("current/"), before):
        torch.testing.assert_close(after[name], before[name])
    assert after["adam/0.step"] == before["adam/0.step"] + read_bundle_info(warm_job.output).best_step


@pytest.mark.parametrize("overrides", [{"size": 8}, {"features": ["ad"]}])
def test_warm_start_rejects_different_model_settings_or_features(base_job, table, tmp_path, overrides):
    with pytest.raises(UserError, match="A warm start needs"):
        train_job(table, tmp_path, warm_start=base_job.output, model=MODEL_CONFIG | overrides)
