# clickmill compare zhihu --preset tafm --data DIR --store DIR
# Tables 3 and 5 of "TAFM: A Recommendation Algorithm Based on Text-Attention Factorization Mechanism".
# The paper does not say how rows are split 8:1:1, so this preset splits by time. It initializes word embeddings from
# Zhihu's vectors. To do the same, copy this file and set model.word_vectors in the TAFM entries.
# The paper gives TAFM dropout and weight decay without values, so 0.1 and 0.00001 are this preset's choice. The decay
# is an L2 penalty on the dense weights only. Row-wise Adagrad updates the embeddings, at its default learning rate.
description: The TAFM paper's models, ablations, fields and settings.
set:
  split: {fractions: [0.8, 0.1, 0.1]}
  encoding: {scale: minmax}
  # The paper's TAFM peaks at epoch 10. At least 11 epochs run, and the best on the validation rows is kept.
  train: {batch_size: 1024, learning_rate: 0.01, epochs: 20, checks_per_epoch: 1, patience: 10}
  model:
    features: [
      member, question, gender, visit_frequency, binary_a, binary_b, binary_c, binary_d, binary_e,
      class_a, class_b, class_c, class_d, class_e, hour, weekday,
      salt, question_age, title_length, description_length, followed_count, topics_followed, topics_of_interest,
      title,
    ]
baseline: TAFM
entries:
  TAFM: {model: tafm, set: &tafm {model.dropout: 0.1, train.l2: 0.00001}, published_auc: 0.7302}
  AFM: {model: afm, without: title, set: &small {model.size: 16}, published_auc: 0.6309}
  CCPM: {model: ccpm, without: title, set: *small, published_auc: 0.6317}
  DCN: {model: dcn, without: title, set: *small, published_auc: 0.6984}
  DeepFM: {model: deepfm, without: title, set: *small, published_auc: 0.6983}
  FNN: {model: fnn, without: title, set: *small, published_auc: 0.6974}
  MLR: {model: mlr, without: title, published_auc: 0.6586}
  NFM: {model: nfm, without: title, set: *small, published_auc: 0.6967}
  PNN: {model: pnn, without: title, set: *small, published_auc: 0.6997}
  Wide&Deep: {model: wide-deep, without: title, set: *small, published_auc: 0.6979}
  xDeepFM: {model: xdeepfm, without: title, set: *small, published_auc: 0.6343}
  TAFM, no autoencoder: {model: tafm, set: {<<: *tafm, model.without: [autoencoder]}}
  TAFM, no attention: {model: tafm, set: {<<: *tafm, model.without: [attention]}}
  TAFM, no autoencoder or attention: {model: tafm, set: {<<: *tafm, model.without: [autoencoder, attention]}}
  TAFM, no LSTM: {model: tafm, set: {<<: *tafm, model.without: [lstm]}}
  TAFM, no BiLSTM: {model: tafm, set: {<<: *tafm, model.without: [bilstm]}}
  TAFM, no CNN: {model: tafm, set: {<<: *tafm, model.without: [cnn]}}
  TAFM, no LSTM or BiLSTM: {model: tafm, set: {<<: *tafm, model.without: [lstm, bilstm]}}
  TAFM, no LSTM or CNN: {model: tafm, set: {<<: *tafm, model.without: [lstm, cnn]}}
  TAFM, no BiLSTM or CNN: {model: tafm, set: {<<: *tafm, model.without: [bilstm, cnn]}}
  TAFM, no text: {model: tafm, set: {<<: *tafm, model.without: [lstm, bilstm, cnn]}}
