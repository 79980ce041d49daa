# clickmill compare criteo --preset fdnn --data DIR --store DIR
# The comparison in Jiang, Gao and Li, "An improved advertising CTR prediction approach based on the fuzzy deep neural
# network", with its five folds, layers, dropout and fine-tuning batch size. Clickmill's optimizers replace its SGD.
# The paper attributes FDNN's advantage to noise robustness but adds no noise. The last four entries test that claim.
# Other departures from the paper:
# - FM and GBDT+FM lack its lambda = 40. That penalizes the whole embedding table once in each epoch, while
#   train.embedding_l2 penalizes a row once in each batch that has it, so no value is equivalent.
# - GBDT+FM uses LightGBM, not XGBoost, and vocabularies instead of hashing to 1 million inputs. It loads the whole fold
#   into memory. If that does not fit, copy this file and lower its model.sample_rows.
# - Each RBM is pretrained for one epoch, with the fine-tuning batch size and learning rate.
description: The FDNN paper's models and settings, and FDNN against DBNLR under added noise.
set:
  split: {method: kfold, folds: 5}
  encoding: {scale: standard}
  # The paper validates after each epoch, and does not say how many epochs without a gain end training.
  train: {batch_size: 4000, learning_rate: 0.005, epochs: 800, checks_per_epoch: 1, patience: 10}
  model:
    features: [
      i1, i2, i3, i4, i5, i6, i7, i8, i9, i10, i11, i12, i13, c1, c2, c3, c4, c5, c6, c7, c8, c9, c10, c11, c12, c13,
      c14, c15, c16, c17, c18, c19, c20, c21, c22, c23, c24, c25, c26,
    ]
baseline: FDNN
entries:
  # 26 fields of 67,000 buckets give the paper's 1.7 million inputs. Its dropout values are keep probabilities.
  FDNN: {model: fdnn, set: &fdnn {model.hidden: [170, 1700, 17], model.dropout: 0.5, model.buckets: 67000}}
  DBNLR: {model: dbnlr, set: &dbnlr {model.hidden: [150, 1500, 15], model.dropout: 0.4, model.buckets: 67000}}
  LR: {model: lr}
  FM: {model: fm, set: {model.size: 30}}
  GBDT+FM:
    model: gbdt-fm
    set:
      model.size: 100
      model.trees: 30
      model.depth: 7
      model.leaves: 128
      model.column_share: 1
      model.sample_rows: 1000000000
      encoding: {transform: log_squared, min_count: 10}
  FDNN, noise 0.5: {model: fdnn, set: *fdnn, noise: 0.5}
  DBNLR, noise 0.5: {model: dbnlr, set: *dbnlr, noise: 0.5, against: "FDNN, noise 0.5"}
  FDNN, noise 2: {model: fdnn, set: *fdnn, noise: 2}
  DBNLR, noise 2: {model: dbnlr, set: *dbnlr, noise: 2, against: "FDNN, noise 2"}
