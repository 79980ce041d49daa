# clickmill compare avito --preset dcin --data DIR --store DIR
# Tables 5 and 6 of "Deep context interaction network based on attention mechanism for click-through rate prediction".
# The paper uses the first million impressions, and this preset uses all of DIR. The paper computes logloss on
# rebalanced rows, so only AUC is comparable. Other departures from the paper:
# - A context entry has the ad's 8 fields and `hist_ctr`, but not its position or the fields of its user and search.
# - Row-wise Adagrad, not Adam, updates the embeddings, and ids that occur fewer than 5 times share one.
# - The paper mentions regularization and dropout without values, and this preset uses neither.
description: The DCIN paper's models, fields and settings.
set:
  history.refresh: 1s
  # The paper treats an entire title or query as one categorical id.
  features.ad_title: {category: Title}
  features.search_query: {category: SearchQuery}
  features.ad_price: {number: Price}
  contexts.fields: [
    ad, ad_title, ad_price, ad_category, ad_category_level, ad_parent_category, ad_subcategory, ad_params,
  ]
  contexts.numbers: [hist_ctr]
  split: {fractions: [0.5, 0.25, 0.25]}
  # The paper's models peak near epoch 8. All 10 epochs run, and the best on the validation rows is kept.
  train: {batch_size: 128, epochs: 10, checks_per_epoch: 1, patience: 10}
  model:
    features: [
      ad, ad_position, ad_title, ad_price, ad_category, ad_category_level, ad_parent_category, ad_subcategory,
      ad_params, hist_ctr, user, ip, logged_on, user_agent, user_os, user_device, user_agent_family, search_query,
      search_location, search_location_level, search_region, search_city, search_category, search_category_level,
      search_parent_category, search_subcategory, search_params,
    ]
    contexts: [page, clicked, unclicked]
baseline: DeepFM
entries:
  FNN: {model: fnn, set: &deep {model.size: 20, model.hidden: [512, 256]}, published_auc: 0.7395}
  Wide&Deep: {model: wide-deep, set: *deep, published_auc: 0.7416}
  DeepFM: {model: deepfm, set: *deep, published_auc: 0.7432}
  DFIN: {model: dfin, set: &cross {model.size: 20, model.layers: 3}, published_auc: 0.7587}
  DFIN without residual: {model: dfin, set: {<<: *cross, model.residual: false}, against: DFIN, published_auc: 0.7551}
  DCN-Pooling: {model: context-pooling, set: *deep, published_auc: 0.7333}
  DCN-Attention: {model: context-attention, set: *deep, against: DCN-Pooling, published_auc: 0.7442}
  DCIN-Pooling: {model: dcin-pooling, set: *cross, published_auc: 0.7734}
  DCIN-Attention: {model: dcin-attention, set: *cross, published_auc: 0.7938}
