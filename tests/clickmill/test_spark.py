"""A project on the application's SparkSession."""

from datetime import UTC

import numpy as np
import pandas as pd
import pytest
from deltalake import DeltaTable

import clickmill
from clickmill import UserError
from tests.manual import read_code_blocks
from tests.shop import make_impressions


@pytest.fixture
def user_session(spark):
    """A session whose settings differ from those that the jobs need."""
    session = spark.newSession()
    session.conf.set("spark.sql.session.timeZone", "Asia/Tokyo")
    session.conf.set("spark.sql.ansi.enabled", "true")
    return session


def create_frame(session, rows):
    return session.createDataFrame(rows.assign(at=rows["at"].dt.tz_localize(UTC)))


def test_spark_frames_in_other_partitions_replace_each_other(user_session, shop_spec, tmp_path):
    rows = pd.concat(make_impressions(day_index, 20) for day_index in range(2))
    # `sentences` is not on the allowlist, so Spark SQL evaluates this. In ANSI mode, the division would fail.
    expression = "hour(at) + coalesce(size(sentences(view)) / 0, 0)"
    overrides = {"tables.shown.derive.hour": expression, "tables.shown.time_zone": "America/Lima"}
    project = clickmill.Project(shop_spec, store=tmp_path, overrides=overrides)
    project.tables["shown"] = create_frame(user_session, rows).repartition(2)
    settings = user_session.conf.getAll
    project.ingest()
    rows = rows.assign(click=1 - rows["click"])[3:]
    project.tables["shown"] = create_frame(user_session, rows).coalesce(1)
    stored_rows = pd.concat(map(pd.read_parquet, DeltaTable(project.ingest()["shown"].table).file_uris()))
    merged = rows.merge(stored_rows, "outer", on=["view", "ad", "click"], validate="1:1")
    assert merged["hour"].tolist() == merged["at_x"].dt.hour.tolist()

    project.tables["shown"] = project.tables["shown"].drop("at").limit(0)
    with pytest.raises(UserError, match=r"^tables\['shown'\] has no column 'at'"):
        project.ingest()
    assert user_session.conf.getAll == settings


def test_manual_scores_a_spark_frame(user_session, trained_project, shop_spec):
    project, evaluation = trained_project
    create_frame(user_session, make_impressions(3, 200).drop(columns="click")).createTempView("pages")
    [example] = [block for block in read_code_blocks("python.md", "python") if "spark" in block]
    variables = {"clickmill": clickmill, "spark": user_session, "spec": shop_spec}
    settings = user_session.conf.getAll
    exec(example.replace('"store"', repr(project.store)), variables)
    assert variables["scores"].sparkSession is user_session
    assert user_session.conf.getAll == settings
    merged = variables["scores"].toPandas().merge(pd.read_parquet(evaluation.predictions_path), on=["view", "ad"])
    assert len(merged) == 400
    np.testing.assert_allclose(merged["score_x"], merged["score_y"], atol=1e-6)


def test_other_object_is_not_a_session(shop_spec, tmp_path):
    with pytest.raises(UserError, match=r"expected a pyspark\.sql\.SparkSession, not builtins\.str"):
        clickmill.Project(shop_spec, store=tmp_path, spark="local")
