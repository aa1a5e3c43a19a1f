# A start for embeddings from an encoder that you cannot change. Save them with
#   numpy.savez("embeddings.npz", train_x=..., train_y=..., test_x=..., test_y=...)
# and optionally `classes` (names for numbered labels) and `train_ids`. Check with `unlearn plan FILE`.
name: my-features
data:
  features: embeddings.npz   # relative to this file
model:                       # no backbone: only the neck, the projection and the head are trained
  neck: 256                  # `none` for a linear classifier
  head: sfx-ce
forget:                      # each entry is a scenario with its own table
  - classes: [0]             # labels as in train_y, or names from `classes`
  # - random: 500            # that many training rows
  # - samples: ids.csv       # an `id` column of values from train_ids
seeds: [0, 1, 2]             # independently trained originals; intervals need at least two
budgets: {quick: 3}          # the most epochs that a method may spend
methods: [fresh, scramble, pulse, drop-output]   # `unlearn methods` lists them all
search: {objective: residual, trials: 20}   # raise `trials` later, and only the new ones run
