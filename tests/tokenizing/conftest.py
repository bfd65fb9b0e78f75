from support.tokenizers import tokenizer  # noqa: F401
