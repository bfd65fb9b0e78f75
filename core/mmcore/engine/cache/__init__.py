"""The cache manager, and one class for each kind of layer state."""
