# Four heads against four methods that change the backbone, on a small network: about an hour on two cores.
# It downloads CIFAR-10; for your own copy, add data.folder=PATH.
name: cifar10-heads
data: {name: cifar10}
model:
  backbone: small-cnn
  projection: none
  train: {epochs: 4}
compare:
  model.head: [sfx-ce, cos-mse, orc-mse, msl-mse]
forget:
  - each_class: [airplane, cat, truck]
budgets: {quick: 3}
methods: [ga, salun, neggrad-plus, bad-teacher]
search: {trials: 12, requests: 2}
rules:
  # Above the head's default, which also has to train data as small as the digits.
  - {when: {model.head: msl-mse}, set: {model.train.lr: 1.0, model.train.weight_decay: 5e-5}}
