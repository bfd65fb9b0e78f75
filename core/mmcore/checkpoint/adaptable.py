"""The layers of a model that LoRA adapters may change."""


class AdaptableLayers:
    pass
