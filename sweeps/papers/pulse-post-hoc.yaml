# PULSE, Table 7: a projection fitted after training, on 1 to 5% of CIFAR-10, on ResNet-50.
# The table names no class, so we take dog. The fit is 3 epochs of Adam at 1e-4; the paper gives no numbers.
# The paper gives pretrained backbones, Adam, batch 256, 10 epochs, three runs and α from 0.8 to 0.9.
# Our choices where it is silent: 224 pixels, a constant rate of 1e-4, no augmentation, a neck of 256 (the
# size of its Figure 2), and each method's other options tuned on validation data within 10 epochs.
name: pulse-post-hoc
data: {name: cifar10}
model:
  backbone: resnet50
  weights: imagenet
  image_size: 224
  neck: 256
  train: {epochs: 10, optimizer: adam, lr: 1e-4, batch_size: 256, schedule: constant}
compare:
  model.projection:
    - {post_hoc: 0.01}
    - {post_hoc: 0.02}
    - {post_hoc: 0.03}
    - {post_hoc: 0.04}
    - {post_hoc: 0.05}
forget:
  - classes: [dog]
seeds: [0, 1, 2]
budgets: {optimum: 10}
methods:
  pulse: {alpha: {values: [0.8, 0.85, 0.9]}}
search: {trials: 30}
retrain: false
