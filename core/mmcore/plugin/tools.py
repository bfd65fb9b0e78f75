"""How a family writes tool calls."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """A special token, then calls such as `{"name": "weather", "arguments": {"city": "Oslo"}}`.

    An answer that starts with a call to one of the request's tools needs no marker.
    """

    marker_id: int  # the token that announces calls
    arguments_key: str = "arguments"
    listed: bool = False  # whether the calls form one JSON list; otherwise each has a line
