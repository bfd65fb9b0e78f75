"""The built-in plugin for text-only Llama and Mistral checkpoints."""
