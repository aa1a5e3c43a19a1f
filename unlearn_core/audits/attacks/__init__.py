"""The attacks that the audits run on a model's outputs, features and weights."""
