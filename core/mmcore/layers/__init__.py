"""The public building blocks of a model. Each takes its tensors from `Weights` as it is built.

Activations are [rows, width], with the rows of all requests packed together. The residual stream
is float32; everything that enters a matrix product has the model's dtype.
"""

from mmcore.checkpoint.weights import Weights
from mmcore.layers.attention import Angles, Batch, CrossAttention, SelfAttention
from mmcore.layers.basic import MLP, GatedMLP, LayerNorm, Linear, RMSNorm
from mmcore.layers.decoder import Decoder, DecoderLayer, Layer
from mmcore.layers.model import Encoder, Model, Stages
from mmcore.layers.towers import ClipTower, SiglipTower
from mmcore.layers.vision import PackedAttention, PatchEmbedding, VisionLayer, normalise

__all__ = [
    "MLP",
    "Angles",
    "Batch",
    "ClipTower",
    "CrossAttention",
    "Decoder",
    "DecoderLayer",
    "Encoder",
    "GatedMLP",
    "Layer",
    "LayerNorm",
    "Linear",
    "Model",
    "PackedAttention",
    "PatchEmbedding",
    "RMSNorm",
    "SelfAttention",
    "SiglipTower",
    "Stages",
    "VisionLayer",
    "Weights",
    "normalise",
]
