"""The stock recipes, as the documentation of Ray, PyTorch and timm teaches them. Each is its own program."""
