from support.commands import (  # noqa: F401
    command,
    refusal,
    shared_client,
    tagged,
    video_client,
    video_command,
)
