import pyarrow as pa
import pytest

from ctr_models.data.encoder_fitting import fit_encoder
from ctr_models.data.row_filter import RowFilter
from ctr_models.embedding.word_vectors import read_word_vectors
from ctr_models.encoding.encoder import WORD_TABLE
from ctr_models.network import Needs
from schemas.errors import UserError
from tests.tables import hash_text, make_rows, make_spec, replace_columns, write_table


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """An encoder whose word vocabulary is "red" and "lamp"."""
    rows, items = make_rows(100)
    rows = replace_columns(rows, title=pa.array([[hash_text("red"), hash_text("lamp")]] * len(rows)))
    manifest = write_table(tmp_path_factory.mktemp("table"), rows, items)
    return fit_encoder(make_spec(), manifest, RowFilter(), len(rows), Needs(size=1, word_size=2))


@pytest.mark.parametrize(
    "content",
    [
        "4 2\nRed 1 2\nunknown 3 4\n\nred 5 6\nlamp 7 8\n",
        "red\t1 2\nlamp\t7 8\n",  # Zhihu's format.
        "red\t1\t2\r\nnew\xa0york\t3\t4\r\nlamp  7  8 \r\n",
    ],
)
def test_first_vector_of_each_known_word_is_used(encoder, tmp_path, content):
    path = tmp_path / "words.txt"
    path.write_text(content)
    row_indices, vectors = read_word_vectors(str(path), 2, encoder)
    vocabulary = encoder.vocabularies[WORD_TABLE]
    row_by_id = dict(zip(vocabulary.keys.tolist(), vocabulary.values.tolist(), strict=True))
    expected = {row_by_id[hash_text("red")]: [1, 2], row_by_id[hash_text("lamp")]: [7, 8]}
    assert dict(zip(row_indices.tolist(), vectors.tolist(), strict=True)) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [("red 1 2 3", "line 1 .* has 3 values, but model.word_size is 2"), ("red 1 nan", "not a finite number")],
)
def test_malformed_line_is_rejected(encoder, tmp_path, content, message):
    path = tmp_path / "words.txt"
    path.write_text(content)
    with pytest.raises(UserError, match=message):
        read_word_vectors(str(path), 2, encoder)
