# The IDK AUC with cross-entropy and with squared error, as in Tables 10 and 11 of The Art of Forgetting,
# on the black-box CIFAR-10 model. Every method gets the same small search, on validation data and one request.
name: check-idk-loss
data: {name: cifar10}
model:
  backbone: resnet18
  weights: imagenet
  frozen: true
  image_size: 96
  neck: 256
  projection: none
  train: {epochs: 10, optimizer: adam, lr: 1e-3, batch_size: 256}
compare:
  model.head: [sfx-ce, sfx-mse, cos-ce, cos-mse, orc-ce, orc-mse]
forget:
  - each_class: [airplane, cat, dog]
budgets: {quick: 3}
search: {trials: 8, requests: 1}
methods: [ga, ftr, lspr]
audits: []
