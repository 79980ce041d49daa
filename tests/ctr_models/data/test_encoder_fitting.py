import numpy as np
import pyarrow as pa
import pytest

from ctr_models.common.ragged import make_list_array
from ctr_models.data.encoder_fitting import fit_encoder
from ctr_models.data.row_filter import RowFilter
from ctr_models.encoding.encoder import FeatureEncoder
from ctr_models.network import Needs
from schemas.errors import UserError
from schemas.timing import MICROSECONDS_PER_DAY
from tests.tables import FIRST_DAY, make_rows, make_spec, replace_columns, write_table


def fit_and_reload_encoder(directory, ads, prices, **encoding):
    """Fit on a day with `ads` and `prices`. The table also has an equally large second day of ad 9 at price 1000."""
    count = len(ads)
    times = pa.array((FIRST_DAY + np.arange(2).repeat(count)) * MICROSECONDS_PER_DAY, pa.timestamp("us", "UTC"))
    rows = replace_columns(make_rows(2 * count)[0], ad=ads + [9] * count, price=prices + [1e3] * count, _time=times)
    spec = make_spec(model={"features": ["ad", "price"]}, encoding=encoding)
    first_day = RowFilter(end=(FIRST_DAY + 1) * MICROSECONDS_PER_DAY)
    fit_encoder(spec, write_table(directory, rows), first_day, count, Needs(size=4)).save(str(directory))
    return FeatureEncoder.load(str(directory))


@pytest.mark.parametrize(
    ("encoding", "expected_rows"),
    [
        ({"min_count": 1}, [3, 2, 4, 1, 0]),
        ({"min_count": 2}, [3, 2, 1, 1, 0]),
        ({"min_count": 1, "max_ids": 1}, [1, 2, 1, 1, 0]),
    ],
)
def test_vocabulary_has_only_frequent_training_ids(tmp_path, encoding, expected_rows):
    ads, prices = [5, 5, 6, 6, 6, 7, None], [1.0] * 6 + [2.0]
    encoder = fit_and_reload_encoder(tmp_path, ads, prices, scale="bins", transform="none", **encoding)
    ad_encoder = encoder.config.ids["ad"]
    indices, signs = ad_encoder.encode_ids(pa.array([5, 6, 7, 9, None]), encoder.vocabularies["ad"])
    assert (indices - ad_encoder.missing).tolist() == expected_rows
    assert signs.tolist() == [1] * 5
    assert encoder.config.numbers["price"].edges == [1, 2]


def test_signed_encoding_without_buckets_is_rejected(tmp_path):
    with pytest.raises(UserError, match="needs `buckets`"):
        fit_and_reload_encoder(tmp_path, [5], [1.0], signed=True)


def test_outcome_is_fitted_and_encoded_only_in_context_entries(tmp_path):
    rows, items = make_rows(300)
    for context, values in {"page": [np.nan], "clicked": [3.0, 40.0]}.items():
        lengths = rows[f"_context_{context}"].combine_chunks().value_lengths().to_numpy()
        lists = make_list_array(np.resize(np.float32(values), lengths.sum()), lengths)
        rows = rows.append_column(f"_context_{context}_seconds", lists)
    manifest = write_table(tmp_path, rows, items).model_copy(update={"context_numbers": ["price", "seconds"]})
    encoder = fit_encoder(make_spec(), manifest, RowFilter(), len(rows), Needs(size=4, contexts=True, numbers=True))
    config, outcome_encoder = encoder.config, encoder.config.numbers["seconds"]
    assert outcome_encoder.edges == [3, 40]
    assert "seconds" not in [*config.choice.row_columns, *config.plain_numbers]

    contexts = encoder.encode(rows.select(config.choice.row_columns), encoder.encode_items([items])).contexts
    page_indices, clicked_indices = (contexts[name].numbers.indices.reshape(-1, 2, 3)[:, 1] for name in contexts)
    assert (page_indices == outcome_encoder.missing).all()
    assert (clicked_indices[:4, 1] - outcome_encoder.missing).tolist() == [2, 3, 2, 3]
