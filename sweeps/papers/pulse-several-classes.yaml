# PULSE, Table 2: 5, 10, 15 and 20 CIFAR-100 classes at once, on ViT-B/16.
# The table names no classes; we take the first ones in alphabetical order.
# The paper gives pretrained backbones, Adam, batch 256, 10 epochs, three runs and α from 0.8 to 0.9.
# Our choices where it is silent: 224 pixels, a constant rate of 1e-4, no augmentation, a neck of 256 (the
# size of its Figure 2), and each method's other options tuned on validation data within 10 epochs.
name: pulse-several-classes
data: {name: cifar100}
model:
  backbone: vit-b16
  weights: imagenet
  image_size: 224
  neck: 256
  projection: joint
  train: {epochs: 10, optimizer: adam, lr: 1e-4, batch_size: 256, schedule: constant}
forget:
  - {name: 5 classes, classes: [0, 1, 2, 3, 4]}
  - {name: 10 classes, classes: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]}
  - {name: 15 classes, classes: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14]}
  - {name: 20 classes, classes: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19]}
seeds: [0, 1, 2]
budgets: {optimum: 10}
methods:
  pulse: {alpha: {values: [0.8, 0.85, 0.9]}}
  bad-teacher: {bn: train}
  ssd: {}
search: {trials: 30}
