import pytest

from jobs.feature_table import columns
from schemas import manifest
from schemas.errors import UserError
from tests.schemas.specs import load_shop_spec

INTERNAL_COLUMNS = [
    *(value for module in (columns, manifest) for name, value in vars(module).items() if name.isupper()),
    *(
        get_name("ad_ctr")
        for get_name in (
            columns.get_key_column,
            columns.get_group_column,
            columns.get_request_column,
            columns.get_value_column,
        )
    ),
    manifest.get_context_column("clicked"),
]


def load_spec_with_column(directory, name, *overrides):
    column_types = f"{{page: long, at: timestamp, user: long, ad: long, price: double, hit: int, {name}: long}}"
    return load_shop_spec(directory, f"tables.log.columns={column_types}", *overrides)


@pytest.mark.parametrize("role", ["key", "keep"])
@pytest.mark.parametrize("name", INTERNAL_COLUMNS)
def test_output_column_with_an_internal_name_is_rejected(tmp_path, role, name):
    with pytest.raises(UserError, match=f"'{name.upper()}' (is reserved|is already in use|conflicts)"):
        load_spec_with_column(tmp_path, name.upper(), f"impressions.{role}={name.upper()}")


@pytest.mark.parametrize(
    ("name", "overrides"),
    [("_at_key0", []), ("_c0_1", []), ("_submission_id", []), ("score", ["impressions.key=score"])],
)
def test_other_collisions_are_rejected(tmp_path, name, overrides):
    with pytest.raises(UserError, match=f"'{name}' is reserved"):
        load_spec_with_column(tmp_path, name, *overrides)


@pytest.mark.parametrize(
    ("name", "override"),
    [
        ("_id", "impressions.key=_id"),
        ("_version", "features.v={category: _version}"),
        ("score", "impressions.keep=score"),
    ],
)
def test_name_without_a_collision_is_accepted(tmp_path, name, override):
    assert name in load_spec_with_column(tmp_path, name, override).tables["log"].column_names
