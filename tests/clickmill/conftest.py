import pandas as pd
import pytest

import clickmill
from schemas.loading import parse_yaml
from tests.shop import SPEC, get_date, make_impressions


@pytest.fixture(scope="package")
def shop_spec():
    """The shop's spec as a dict without a `path`, with a fast model that does not predict slot 3."""
    spec = parse_yaml(SPEC, "shop")
    del spec["tables"]["shown"]["path"], spec["contexts"]
    spec["impressions"]["predict"] = "slot < 3"
    spec["split"] = {"valid_from": get_date(2), "test_from": get_date(3)}
    return spec | {"name": "shop", "model": {"name": "lr"}}


@pytest.fixture(scope="package")
def trained_project(shop_spec, tmp_path_factory):
    """A project on a DataFrame of four days, and its evaluation on the last one."""
    log = pd.concat([make_impressions(day_index, 200) for day_index in range(4)])
    project = clickmill.Project(shop_spec, store=tmp_path_factory.mktemp("store"), tables={"shown": log})
    project.build_features()
    project.train()
    return project, project.evaluate(by="position")
