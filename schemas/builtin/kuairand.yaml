# KuaiRand-Pure, Kuaishou's short-video log (Gao et al., CIKM 2022). Each row is an impression. There are no pages.
# is_click, the other is_* reactions, play_time_ms and *_stay_time are known only after the impression, so they are
# outcomes: history for later rows, and auxiliary targets. video_features_statistic_pure.csv (averages over the entire
# month) and a video's final visible_status would leak, so they are omitted.
tables:
  log:
    path: log_standard_*.csv
    # Some rows are exact duplicates, so no combination of columns is a key.
    row_number: row
    time_format: epoch_ms
    columns: {
      user_id: long, video_id: long, time_ms: timestamp, tab: int, duration_ms: long, long_view: int,
      is_click: int, is_like: int, is_profile_enter: int, play_time_ms: long, comment_stay_time: long,
    }
    derive:
      duration_bucket: int(2 * log2(1 + duration_ms / 1000))
      # A long view lasts 18 seconds, or the whole of a shorter video.
      watched: least(play_time_ms, 18000) / 18000
      skipped: play_time_ms < 3000
      read_comments: comment_stay_time > 0
  users:
    path: user_features_pure.csv
    key: user_id
    columns:
      user_id: long
      user_active_degree: string
      is_live_streamer: int
      is_video_author: int
      follow_user_num: long
      fans_user_num: long
      friend_user_num: long
      register_days: long
      # Categorical codes of undisclosed user attributes.
      onehot_feat0: int
      onehot_feat1: int
      onehot_feat2: int
      onehot_feat3: int
      onehot_feat4: int
      onehot_feat5: int
      onehot_feat6: int
      onehot_feat7: int
      onehot_feat8: int
      onehot_feat9: int
      onehot_feat10: int
      onehot_feat11: int
  videos:
    path: video_features_basic_pure.csv
    key: video_id
    columns:
      video_id: long
      author_id: long
      video_type: string
      upload_type: string
      server_width: double
      server_height: double
      music_type: int
      tag: string
    derive:
      first_tag: substring_index(tag, ',', 1)

impressions:
  from: log
  join: [users, videos]
  key: row
  time: time_ms
  user: user_id
  item: video_id
  label: long_view
  outcomes: [is_click, play_time_ms, watched, skipped, is_like, is_profile_enter, read_comments]

history: {refresh: 1d}

features:
  tab: {category: tab}
  hour: {calendar: hour}

  video: {category: video_id}
  author: {category: author_id}
  video_type: {category: video_type}
  upload_type: {category: upload_type}
  music_type: {category: music_type}
  portrait: {category: server_height > server_width}
  tags: {tags: tag, max_length: 8}
  duration: {number: duration_ms, encode: {bins: 32}}
  duration_tab: {cross: [duration_bucket, tab]}

  activity: {category: user_active_degree}
  live_streamer: {category: is_live_streamer}
  video_author: {category: is_video_author}
  follows: {number: follow_user_num}
  fans: {number: fans_user_num}
  friends: {number: friend_user_num}
  account_age: {number: register_days}
  user_code_0: {category: onehot_feat0}
  user_code_1: {category: onehot_feat1}
  user_code_2: {category: onehot_feat2}
  user_code_3: {category: onehot_feat3}
  user_code_4: {category: onehot_feat4}
  user_code_5: {category: onehot_feat5}
  user_code_6: {category: onehot_feat6}
  user_code_7: {category: onehot_feat7}
  user_code_8: {category: onehot_feat8}
  user_code_9: {category: onehot_feat9}
  user_code_10: {category: onehot_feat10}
  user_code_11: {category: onehot_feat11}

  video_ctr: {feedback: video_id}
  video_tab_ctr: {feedback: video_id, prior_by: tab}
  author_ctr: {feedback: author_id}
  user_ctr: {feedback: user_id, recency: true}
  user_recent_ctr: {feedback: user_id, half_life: 2d}
  user_tab_ctr: {feedback: user_id, prior_by: tab}
  user_tag_ctr: {feedback: [user_id, first_tag]}
  user_duration_ctr: {feedback: [user_id, duration_bucket]}
  user_author_ctr: {feedback: [user_id, author_id]}
  user_video_ctr: {feedback: [user_id, video_id], recency: true}

  video_watched: {mean: watched, by: video_id}
  video_completion: {mean: &completion "least(play_time_ms / greatest(duration_ms, 1000), 2)", by: video_id}
  video_likes: {mean: is_like, by: video_id}
  video_profile_visits: {mean: is_profile_enter, by: video_id}
  video_comment_reads: {mean: read_comments, by: video_id}
  video_tab_watched: {mean: watched, by: [video_id, tab]}
  video_tab_play_time: {mean: &play_time "ln(1 + least(play_time_ms, 300000) / 1000)", by: [video_id, tab]}
  video_tab_clicks: {mean: is_click, by: [video_id, tab]}
  video_tab_skips: {mean: skipped, by: [video_id, tab]}
  user_clicks: {mean: is_click, by: user_id}
  user_play_time: {mean: *play_time, by: user_id}
  user_completion: {mean: *completion, by: user_id}
  user_unplayed: {mean: play_time_ms = 0, by: user_id}
  user_likes: {mean: is_like, by: user_id}
  user_profile_visits: {mean: is_profile_enter, by: user_id}
  user_comment_reads: {mean: read_comments, by: user_id}
  user_duration: {mean: ln(1 + duration_ms / 1000), by: user_id}
  user_tab_watched: {mean: watched, by: [user_id, tab]}
  user_tab_play_time: {mean: *play_time, by: [user_id, tab]}
  user_tab_clicks: {mean: is_click, by: [user_id, tab]}
  user_tab_skips: {mean: skipped, by: [user_id, tab]}
  user_tag_watched: {mean: watched, by: [user_id, first_tag]}
  user_duration_watched: {mean: watched, by: [user_id, duration_bucket]}

contexts: {clicked: 50, unclicked: 50, fields: [video, author, tags, duration], numbers: [watched, video_tab_ctr]}

encoding: {transform: log}
train: {half_life: 5d}
split: {valid_from: 2022-04-22, test_from: 2022-04-25}
