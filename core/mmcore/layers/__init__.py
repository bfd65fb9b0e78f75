"""The public building blocks of a model. Each takes its tensors from `Weights` as it is built.

Activations are [rows, width], with the rows of all requests packed together. The residual stream
is float32; everything that enters a matrix product has the model's dtype.
"""

from mmcore.checkpoint.weights import Weights
from mmcore.layers.attention import Batch, KVLayout, SelfAttention
from mmcore.layers.basic import MLP, Embedding, GatedMLP, LayerNorm, Linear, RMSNorm
from mmcore.layers.decoder import Decoder, DecoderLayer
from mmcore.layers.model import Encoder, Model, Stages
from mmcore.layers.rotary import Rotary
from mmcore.layers.vision import PackedAttention, VisionLayer, VisionTower, normalise

__all__ = [
    "MLP",
    "Batch",
    "Decoder",
    "DecoderLayer",
    "Embedding",
    "Encoder",
    "GatedMLP",
    "KVLayout",
    "LayerNorm",
    "Linear",
    "Model",
    "PackedAttention",
    "RMSNorm",
    "Rotary",
    "SelfAttention",
    "Stages",
    "VisionLayer",
    "VisionTower",
    "Weights",
    "normalise",
]
