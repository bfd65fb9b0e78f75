"""OpenAI's Responses and Anthropic's Messages, each run as a chat request."""
