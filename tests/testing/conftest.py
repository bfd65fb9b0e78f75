from support.scaffolded import heron, tiny_heron  # noqa: F401
