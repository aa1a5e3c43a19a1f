"""`unlearn audit`: checks whether one model directory has forgotten data that another was trained on."""
