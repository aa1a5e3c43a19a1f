# PULSE, Table 14: the forget set's entropy at four values of α, on CIFAR-100 and ResNet-18.
# The table names no class, so we take aquarium_fish.
# The paper gives pretrained backbones, Adam, batch 256, 10 epochs and three runs.
# Our choices where it is silent: 224 pixels, a constant rate of 1e-4, no augmentation, a neck of 256 (the
# size of its Figure 2), and one epoch of Adam at 1e-2 for P_forget, so that only α differs between rows.
name: pulse-entropy
data: {name: cifar100}
model:
  backbone: resnet18
  weights: imagenet
  image_size: 224
  neck: 256
  projection: joint
  train: {epochs: 10, optimizer: adam, lr: 1e-4, batch_size: 256, schedule: constant}
forget:
  - classes: [aquarium_fish]
seeds: [0, 1, 2]
budgets: {optimum: 10}
methods:
  alpha-098: {use: pulse, lr: 1e-2, epochs: 1, alpha: 0.98}
  alpha-095: {use: pulse, lr: 1e-2, epochs: 1, alpha: 0.95}
  alpha-090: {use: pulse, lr: 1e-2, epochs: 1, alpha: 0.9}
  alpha-085: {use: pulse, lr: 1e-2, epochs: 1, alpha: 0.85}
search: none
retrain: false
