"""The built-in spec `kuairand`, on generated rows in the dataset's format."""

import pandas as pd
import pyarrow as pa
import pytest

from ctr_models.data.row_filter import scan_rows
from jobs.feature_table.builder import build_features
from jobs.storage.store import Store
from schemas.errors import UserError
from schemas.loading import load_spec

POST_IMPRESSION_COLUMNS = ["is_click", "is_like", "is_follow", "is_comment", "is_forward", "is_hate"]
POST_IMPRESSION_COLUMNS += ["play_time_ms", "profile_stay_time", "comment_stay_time", "is_profile_enter"]
DAY_MS, APRIL_21_NOON_MS = 86_400_000, 1_650_542_400_000


def write_log(path, rows):
    log = pd.DataFrame(rows, columns=["user_id", "video_id", "time_ms", "tab", "long_view"])
    log = log.assign(duration_ms=65_400, is_rand=0, **dict.fromkeys(POST_IMPRESSION_COLUMNS, log["long_view"]))
    log.to_csv(path, index=False)


def write_dataset(directory):
    first_day, second_day = APRIL_21_NOON_MS, APRIL_21_NOON_MS + DAY_MS
    # Not in time order, and with an exact duplicate.
    rows = [(0, 1, first_day + 5, 1, 1), (0, 0, first_day, 0, 0), (0, 0, first_day, 0, 0), (1, 1, first_day, 0, 1)]
    write_log(directory / "log_standard_4_08_to_4_21_pure.csv", rows)
    write_log(directory / "log_standard_4_22_to_5_08_pure.csv.gz", [(0, 1, second_day, 1, 0)])
    write_log(directory / "log_random_4_22_to_5_08_pure.csv", [(1, 0, second_day, 1, 0)])
    users = pd.DataFrame({"user_id": [0, 1], "user_active_degree": "full_active", "is_live_streamer": -124})
    users = users.assign(is_video_author=1, fans_user_num_range="[100,1k)", register_days=799)
    users = users.assign(follow_user_num=514, fans_user_num=150, friend_user_num=34)
    users = users.assign(**{f"onehot_feat{index}": [1.0, None] for index in range(18)})
    users.to_csv(directory / "user_features_pure.csv", index=False)
    videos = pd.DataFrame({"video_id": [0, 1], "author_id": 7, "tag": [None, "39,68"], "music_type": [9.0, None]})
    videos = videos.assign(video_type="NORMAL", upload_type="Kmovie", server_width=720.0, server_height=1280.0)
    videos.to_csv(directory / "video_features_basic_pure.csv", index=False)


@pytest.mark.parametrize("name", [*POST_IMPRESSION_COLUMNS, "watched"])
def test_no_post_impression_column_can_be_a_feature_of_its_row(name):
    with pytest.raises(UserError, match=r"features\.leak"):
        load_spec("kuairand", [f"features.leak={{number: {name}}}"])


def test_rows_are_numbered_across_files_and_see_only_earlier_days(tmp_path):
    (tmp_path / "data").mkdir()
    write_dataset(tmp_path / "data")
    manifest = build_features(load_spec("kuairand"), str(tmp_path / "data"), Store(str(tmp_path / "store")))
    columns = ["row", "label", "tags", "_context_clicked", "_context_unclicked"]
    columns += [name for column in manifest.columns for name in column.stored_names]
    rows = pa.concat_tables(scan_rows(manifest, None, columns)).sort_by("row").to_pylist()
    assert [(row["row"], row["label"]) for row in rows] == [(1, 1), (2, 0), (3, 0), (4, 1), (5, 0)]
    assert not any(row["user_ctr_impressions"] for row in rows[:4])

    last_row = rows[4]
    expected_counts = {"video": (2, 2), "video_tab": (1, 1), "author": (4, 2), "user": (3, 1), "user_tag": (1, 1)}
    for key, counts in expected_counts.items():
        assert (last_row[f"{key}_ctr_impressions"], last_row[f"{key}_ctr_clicks"]) == counts, key
    assert [len(last_row[name]) for name in ("tags", "_context_clicked", "_context_unclicked")] == [2, 1, 2]
