# PULSE, Figure 3: forget against retain accuracy as α goes from 0 to 1, on CIFAR-10 and ViT-B/16.
# The figure names no class, so we take dog. An α of 0.5 or less cancels or flips P: expect collapsed rows.
# The paper gives pretrained backbones, Adam, batch 256, 10 epochs and three runs.
# Our choices where it is silent: 224 pixels, a constant rate of 1e-4, no augmentation, a neck of 256 (the
# size of its Figure 2), and one epoch of Adam at 1e-2 for P_forget, so that only α differs between rows.
name: pulse-alpha
data: {name: cifar10}
model:
  backbone: vit-b16
  weights: imagenet
  image_size: 224
  neck: 256
  projection: joint
  train: {epochs: 10, optimizer: adam, lr: 1e-4, batch_size: 256, schedule: constant}
forget:
  - classes: [dog]
seeds: [0, 1, 2]
budgets: {optimum: 10}
methods:
  alpha-000: {use: pulse, lr: 1e-2, epochs: 1, alpha: 0.0}
  alpha-010: {use: pulse, lr: 1e-2, epochs: 1, alpha: 0.1}
  alpha-020: {use: pulse, lr: 1e-2, epochs: 1, alpha: 0.2}
  alpha-030: {use: pulse, lr: 1e-2, epochs: 1, alpha: 0.3}
  alpha-040: {use: pulse, lr: 1e-2, epochs: 1, alpha: 0.4}
  alpha-050: {use: pulse, lr: 1e-2, epochs: 1, alpha: 0.5}
  alpha-060: {use: pulse, lr: 1e-2, epochs: 1, alpha: 0.6}
  alpha-070: {use: pulse, lr: 1e-2, epochs: 1, alpha: 0.7}
  alpha-080: {use: pulse, lr: 1e-2, epochs: 1, alpha: 0.8}
  alpha-090: {use: pulse, lr: 1e-2, epochs: 1, alpha: 0.9}
  alpha-100: {use: pulse, lr: 1e-2, epochs: 1, alpha: 1.0}
search: none
retrain: false
