# EB-NeRD, Ekstra Bladet's news log. Each row is a page. Its list of articles is not in display order.
# read_time, scroll_percentage and next_* are known only after the page view, so they are not read.
tables:
  behaviors:
    path: "*/behaviors.parquet"
    columns:
      impression_id: long
      impression_time: timestamp
      user_id: long
      session_id: long
      article_id: long
      article_ids_inview: array<long>
      article_ids_clicked: array<long>
      device_type: int
      is_sso_user: boolean
      is_subscriber: boolean
      gender: int
      age: int
    explode: {item: article_ids_inview}
    derive:
      clicked: array_contains(article_ids_clicked, item)
      shown: size(article_ids_inview)
      # Ids increase over time, so this measures an article's age relative to the newest one on the page.
      ids_behind: array_max(article_ids_inview) - item

impressions:
  from: behaviors
  key: [impression_id, item]
  time: impression_time
  user: user_id
  item: item
  page: impression_id
  label: clicked

history: {refresh: 1h}

features:
  device: {category: device_type}
  logged_in: {category: is_sso_user}
  subscriber: {category: is_subscriber}
  gender: {category: gender}
  age: {category: age}
  hour: {calendar: hour}
  on_front_page: {category: article_id IS NULL}
  is_open_article: {category: item <=> article_id}
  page_size: {page: size}
  behind: {number: ids_behind, in_page: true}
  item_ctr: {feedback: item, recency: true, in_page: true}
  item_ctr_3h: {feedback: item, half_life: 3h, in_page: true}
  item_ctr_now: {feedback: item, half_life: 30m, in_page: true}
  item_place_ctr: {feedback: [item, article_id IS NULL], half_life: 6h, in_page: true}
  item_subscriber_ctr: {feedback: [item, is_subscriber], half_life: 12h, in_page: true}
  item_device_ctr: {feedback: [item, device_type], half_life: 6h, in_page: true}
  item_size_ctr: {feedback: [item, "least(int(log2(shown)), 5)"], half_life: 6h, in_page: true}
  user_ctr: {feedback: user_id, recency: true}
  user_item_ctr: {feedback: [user_id, item], recency: true, in_page: true}
  user_item_now: {feedback: [user_id, item], half_life: 3h, in_page: true}
  user_behind_ctr: {feedback: [user_id, int(log2(1 + ids_behind) / 2)], in_page: true}

encoding: {transform: log}
split: {valid_from: 2023-05-23, test_from: 2023-05-24}
