# PULSE, Table 5: 500 random CIFAR-10 samples, on ResNet-50. All three runs forget the same draw.
# The paper gives pretrained backbones, Adam, batch 256, 10 epochs, three runs and α from 0.8 to 0.9.
# Our choices where it is silent: 224 pixels, a constant rate of 1e-4, no augmentation, a neck of 256 (the
# size of its Figure 2), and each method's other options tuned on validation data within 10 epochs.
name: pulse-random-cifar10
data: {name: cifar10}
model:
  backbone: resnet50
  weights: imagenet
  image_size: 224
  neck: 256
  projection: joint
  train: {epochs: 10, optimizer: adam, lr: 1e-4, batch_size: 256, schedule: constant}
forget:
  - random: 500
seeds: [0, 1, 2]
budgets: {optimum: 10}
methods:
  pulse: {alpha: {values: [0.8, 0.85, 0.9]}}
  bad-teacher: {bn: train}
  ssd: {}
search: {trials: 30}
