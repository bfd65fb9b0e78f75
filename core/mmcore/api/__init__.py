"""The Python API: LLM, LLMEngine and AsyncLLMEngine."""
