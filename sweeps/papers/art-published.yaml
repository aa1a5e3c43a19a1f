# The Art of Forgetting, Tables 1, 2 and 5 to 13, at the settings that it publishes in Tables 3 and 4.
# UNSIR's `epochs` is impair plus repair. Our copy of Table 3 lacks its repair epochs under squared error; we
# take 2, as under cross-entropy. The rate of 0.1 that both tables list for IU with cos-ce has no use.
# Its 100 trials are 10 classes × 10 seeds, and its SalUn is salun-zg. Our choices where it is silent: 1,000
# retain samples of each class, flips beside the padded crops in training, momentum 0.9 and batch norm in
# train mode while unlearning, and one retrained model a class. We hold out a tenth of the training data.
# For Figure 2, add 'forget={classes: [truck]}' 'methods={ga: {bn: train}}' and read idk_confusion.
name: art-published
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
search: none
methods:
  ga: {bn: train}
  ftr: {bn: train}
  ftn: {bn: train}
  lspn: {bn: train}
  lspr: {bn: train}
  iu: {}
  salun-zg: {bn: train}
  unsir: {bn: train}
rules:
  # Table 3
  - when: {budget: quick, model.head: orc-mse}
    set:
      methods.ga.epochs: 1
      methods.ga.lr: 0.005
      methods.ftr.epochs: 2
      methods.ftr.lr: 0.05
      methods.ftn.epochs: 1
      methods.ftn.lr: 1e-5
      methods.lspn.epochs: 1
      methods.lspn.lr: 1e-5
      methods.lspn.gamma: 1e-5
      methods.lspr.epochs: 3
      methods.lspr.lr: 0.01
      methods.lspr.gamma: 1e-4
      methods.iu.alpha: 2
      methods.salun-zg.epochs: 3
      methods.salun-zg.lr: 0.1
      methods.salun-zg.sparsity: 0.9
      methods.unsir.impair_epochs: 1
      methods.unsir.epochs: 3
      methods.unsir.impair_lr: 0.08
      methods.unsir.lr: 0.02
  - when: {budget: quick, model.head: cos-mse}
    set:
      methods.ga.epochs: 1
      methods.ga.lr: 5e-4
      methods.ftr.epochs: 3
      methods.ftr.lr: 0.05
      methods.ftn.epochs: 1
      methods.ftn.lr: 0.001
      methods.lspn.epochs: 1
      methods.lspn.lr: 1e-5
      methods.lspn.gamma: 0.001
      methods.lspr.epochs: 3
      methods.lspr.lr: 0.01
      methods.lspr.gamma: 1e-4
      methods.iu.alpha: 2
      methods.salun-zg.epochs: 3
      methods.salun-zg.lr: 0.005
      methods.salun-zg.sparsity: 0.2
      methods.unsir.impair_epochs: 1
      methods.unsir.epochs: 3
      methods.unsir.impair_lr: 0.08
      methods.unsir.lr: 0.01
  - when: {budget: quick, model.head: [sfx-mse, msl-mse]}
    set:
      methods.ga.epochs: 2
      methods.ga.lr: 5e-4
      methods.ftr.epochs: 3
      methods.ftr.lr: 0.05
      methods.ftn.epochs: 1
      methods.ftn.lr: 1e-5
      methods.lspn.epochs: 1
      methods.lspn.lr: 1e-5
      methods.lspn.gamma: 1e-4
      methods.lspr.epochs: 3
      methods.lspr.lr: 5e-5
      methods.lspr.gamma: 0.01
      methods.iu.alpha: 2
      methods.salun-zg.epochs: 3
      methods.salun-zg.lr: 0.05
      methods.salun-zg.sparsity: 0.6
      methods.unsir.impair_epochs: 1
      methods.unsir.epochs: 3
      methods.unsir.impair_lr: 1e-4
      methods.unsir.lr: 0.01
  - when: {budget: quick, model.head: orc-ce}
    set:
      methods.ga.epochs: 3
      methods.ga.lr: 1e-4
      methods.ftr.epochs: 3
      methods.ftr.lr: 0.05
      methods.ftn.epochs: 1
      methods.ftn.lr: 1e-5
      methods.lspn.epochs: 1
      methods.lspn.lr: 1e-5
      methods.lspn.gamma: 0.01
      methods.lspr.epochs: 3
      methods.lspr.lr: 0.005
      methods.lspr.gamma: 0.001
      methods.iu.alpha: 1
      methods.salun-zg.epochs: 1
      methods.salun-zg.lr: 0.05
      methods.salun-zg.sparsity: 0.5
      methods.unsir.impair_epochs: 1
      methods.unsir.epochs: 3
      methods.unsir.impair_lr: 0.08
      methods.unsir.lr: 0.01
  - when: {budget: quick, model.head: cos-ce}
    set:
      methods.ga.epochs: 1
      methods.ga.lr: 5e-4
      methods.ftr.epochs: 2
      methods.ftr.lr: 0.05
      methods.ftn.epochs: 1
      methods.ftn.lr: 1e-5
      methods.lspn.epochs: 1
      methods.lspn.lr: 1e-5
      methods.lspn.gamma: 5e-6
      methods.lspr.epochs: 3
      methods.lspr.lr: 0.001
      methods.lspr.gamma: 0.005
      methods.iu.alpha: 1
      methods.salun-zg.epochs: 3
      methods.salun-zg.lr: 0.005
      methods.salun-zg.sparsity: 0.7
      methods.unsir.impair_epochs: 1
      methods.unsir.epochs: 3
      methods.unsir.impair_lr: 0.01
      methods.unsir.lr: 0.005
  - when: {budget: quick, model.head: sfx-ce}
    set:
      methods.ga.epochs: 3
      methods.ga.lr: 5e-5
      methods.ftr.epochs: 2
      methods.ftr.lr: 0.1
      methods.ftn.epochs: 1
      methods.ftn.lr: 1e-5
      methods.lspn.epochs: 1
      methods.lspn.lr: 1e-4
      methods.lspn.gamma: 0.01
      methods.lspr.epochs: 3
      methods.lspr.lr: 0.001
      methods.lspr.gamma: 0.01
      methods.iu.alpha: 0.2
      methods.salun-zg.epochs: 1
      methods.salun-zg.lr: 0.01
      methods.salun-zg.sparsity: 0.5
      methods.unsir.impair_epochs: 1
      methods.unsir.epochs: 3
      methods.unsir.impair_lr: 0.05
      methods.unsir.lr: 0.02
  # Table 4
  - when: {budget: optimum, model.head: orc-mse}
    set:
      methods.ga.epochs: 1
      methods.ga.lr: 0.005
      methods.ftr.epochs: 20
      methods.ftr.lr: 0.01
      methods.ftn.epochs: 1
      methods.ftn.lr: 1e-5
      methods.lspn.epochs: 1
      methods.lspn.lr: 1e-5
      methods.lspn.gamma: 1e-5
      methods.lspr.epochs: 20
      methods.lspr.lr: 0.01
      methods.lspr.gamma: 1e-5
      methods.iu.alpha: 2
      methods.salun-zg.epochs: 8
      methods.salun-zg.lr: 0.1
      methods.salun-zg.sparsity: 0.4
      methods.unsir.impair_epochs: 3
      methods.unsir.epochs: 13
      methods.unsir.impair_lr: 5e-4
      methods.unsir.lr: 0.01
  - when: {budget: optimum, model.head: cos-mse}
    set:
      methods.ga.epochs: 15
      methods.ga.lr: 1e-4
      methods.ftr.epochs: 18
      methods.ftr.lr: 0.05
      methods.ftn.epochs: 4
      methods.ftn.lr: 1e-5
      methods.lspn.epochs: 1
      methods.lspn.lr: 1e-5
      methods.lspn.gamma: 0.001
      methods.lspr.epochs: 10
      methods.lspr.lr: 0.001
      methods.lspr.gamma: 5e-4
      methods.iu.alpha: 2
      methods.salun-zg.epochs: 12
      methods.salun-zg.lr: 0.005
      methods.salun-zg.sparsity: 0.9
      methods.unsir.impair_epochs: 1
      methods.unsir.epochs: 11
      methods.unsir.impair_lr: 0.08
      methods.unsir.lr: 0.01
  - when: {budget: optimum, model.head: [sfx-mse, msl-mse]}
    set:
      methods.ga.epochs: 18
      methods.ga.lr: 5e-5
      methods.ftr.epochs: 12
      methods.ftr.lr: 0.05
      methods.ftn.epochs: 1
      methods.ftn.lr: 1e-5
      methods.lspn.epochs: 1
      methods.lspn.lr: 1e-5
      methods.lspn.gamma: 1e-4
      methods.lspr.epochs: 20
      methods.lspr.lr: 1e-5
      methods.lspr.gamma: 0.01
      methods.iu.alpha: 2
      methods.salun-zg.epochs: 18
      methods.salun-zg.lr: 0.05
      methods.salun-zg.sparsity: 0.8
      methods.unsir.impair_epochs: 1
      methods.unsir.epochs: 3
      methods.unsir.impair_lr: 1e-4
      methods.unsir.lr: 0.01
  - when: {budget: optimum, model.head: orc-ce}
    set:
      methods.ga.epochs: 20
      methods.ga.lr: 1e-5
      methods.ftr.epochs: 20
      methods.ftr.lr: 0.05
      methods.ftn.epochs: 1
      methods.ftn.lr: 1e-5
      methods.lspn.epochs: 1
      methods.lspn.lr: 1e-5
      methods.lspn.gamma: 0.01
      methods.lspr.epochs: 8
      methods.lspr.lr: 5e-4
      methods.lspr.gamma: 0.005
      methods.iu.alpha: 1
      methods.salun-zg.epochs: 15
      methods.salun-zg.lr: 0.05
      methods.salun-zg.sparsity: 0.5
      methods.unsir.impair_epochs: 1
      methods.unsir.epochs: 11
      methods.unsir.impair_lr: 0.08
      methods.unsir.lr: 0.01
  - when: {budget: optimum, model.head: cos-ce}
    set:
      methods.ga.epochs: 1
      methods.ga.lr: 5e-4
      methods.ftr.epochs: 18
      methods.ftr.lr: 0.05
      methods.ftn.epochs: 1
      methods.ftn.lr: 1e-5
      methods.lspn.epochs: 1
      methods.lspn.lr: 1e-5
      methods.lspn.gamma: 5e-6
      methods.lspr.epochs: 12
      methods.lspr.lr: 0.01
      methods.lspr.gamma: 1e-4
      methods.iu.alpha: 1
      methods.salun-zg.epochs: 20
      methods.salun-zg.lr: 0.01
      methods.salun-zg.sparsity: 0.4
      methods.unsir.impair_epochs: 1
      methods.unsir.epochs: 9
      methods.unsir.impair_lr: 0.02
      methods.unsir.lr: 0.01
  - when: {budget: optimum, model.head: sfx-ce}
    set:
      methods.ga.epochs: 3
      methods.ga.lr: 5e-5
      methods.ftr.epochs: 20
      methods.ftr.lr: 0.05
      methods.ftn.epochs: 1
      methods.ftn.lr: 1e-5
      methods.lspn.epochs: 1
      methods.lspn.lr: 1e-4
      methods.lspn.gamma: 0.01
      methods.lspr.epochs: 15
      methods.lspr.lr: 5e-4
      methods.lspr.gamma: 0.005
      methods.iu.alpha: 0.2
      methods.salun-zg.epochs: 8
      methods.salun-zg.lr: 0.05
      methods.salun-zg.sparsity: 0.5
      methods.unsir.impair_epochs: 2
      methods.unsir.epochs: 12
      methods.unsir.impair_lr: 0.02
      methods.unsir.lr: 0.02
