"""The cache's storage, and for each kind of layer state, the tensors that address it."""
