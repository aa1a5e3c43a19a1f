"""`unlearn export`: writes a sweep's result as a model directory, using only the store."""
