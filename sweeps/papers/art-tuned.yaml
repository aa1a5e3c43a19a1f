# The Art of Forgetting, Tables 1, 2 and 5 to 13, with every method tuned over the ranges of its appendix B.2.
# The paper gives no search procedure; we give each cell 30 TPE trials on three requests and validation data.
# Its 100 trials are 10 classes × 10 seeds, and its SalUn is salun-zg. Our choices where it is silent: 1,000
# retain samples of each class, flips beside the padded crops in training, momentum 0.9 and batch norm in
# train mode while unlearning, and one retrained model a class. We hold out a tenth of the training data.
# For Figure 2, add 'forget={classes: [truck]}' 'methods={ga: {bn: train}}' and read idk_confusion.
name: art-tuned
data: {name: cifar10}
model:
  backbone: resnet18
  weights: none
  projection: none
  train:
    epochs: 200
    optimizer: sgd
    lr: 0.1
    batch_size: 64
    momentum: 0.9
    nesterov: true
    weight_decay: 5e-4
    schedule: step
    step_epochs: 20
    augment: flip-crop
retrain:
  seeds: 1
  train: {epochs: 150, schedule: cosine}
compare:
  model.head: [sfx-ce, cos-ce, orc-ce, sfx-mse, cos-mse, orc-mse, msl-mse]
forget:
  - each_class: all
seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
budgets: {quick: 3, optimum: 20}
search: {trials: 30, sampler: tpe, requests: 3}
methods:
  ga:
    bn: train
    lr: &rates {min: 1e-5, max: 1e-1, log: true}
  ftr: {bn: train, lr: *rates, weight_decay: 0}
  ftn: {bn: train, lr: *rates}
  lspn: {bn: train, lr: *rates, gamma: {min: 1e-6, max: 1e-2, log: true}}
  lspr: {bn: train, lr: *rates, gamma: {min: 1e-6, max: 1e-2, log: true}}
  iu: {alpha: {min: 0.1, max: 20, log: true}}
  salun-zg: {bn: train, lr: *rates, sparsity: {min: 0.1, max: 0.9}}
  unsir: {bn: train, lr: *rates, impair_lr: *rates}
