# Which methods remove a class from a network's features, and which only hide it.
name: check-audits
data: {name: cifar10}
model: {backbone: small-cnn, projection: none, train: {epochs: 4}}
forget: [{classes: [truck]}]
budgets: {quick: 2}
search: {trials: 4}
methods: [pulse, ga, boundary-shrink, jit, ftr, lspr, salun-zg, unsir, random-labels, salun, neggrad-plus, scrub,
          bad-teacher, iu, ssd, ftn, lspn, emmn]
