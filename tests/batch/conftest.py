from support.commands import command, refusal, shared_client  # noqa: F401
