"""How a family writes tool calls."""


class ToolFormat:
    pass
