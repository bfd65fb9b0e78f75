"""`mmcore chat`: a conversation in the terminal, with a model here or on a server."""
