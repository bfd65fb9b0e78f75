"""The public building blocks of a model. Each takes its tensors from `Weights` as it is built.

Activations are [rows, width], with the rows of all requests packed together. The residual stream
is float32; everything that enters a matrix product has the model's dtype.
"""

from mmcore.checkpoint.weights import Weights
from mmcore.layer_state import LayerState, PagedState, RecurrentState, SharedState
from mmcore.layers.attention import CrossAttention, PagedAttention, SelfAttention
from mmcore.layers.basic import MLP, GatedMLP, LayerNorm, Linear, RMSNorm, RowParallelLinear
from mmcore.layers.batch import Angles, Batch
from mmcore.layers.decoder import Decoder, DecoderLayer, Layer
from mmcore.layers.delta_net import GatedDeltaNet
from mmcore.layers.draft_head import DraftHead
from mmcore.layers.experts import Experts, SparseMLP
from mmcore.layers.gating import gate
from mmcore.layers.merging_tower import MergingTower
from mmcore.layers.model import Encoder, Model, Stages
from mmcore.layers.native_resolution import NativeResolutionTower
from mmcore.layers.rotary import Rotary, rotate
from mmcore.layers.towers import ClipTower, SiglipTower
from mmcore.layers.vision import PackedAttention, PatchEmbedding, VisionLayer, normalise
from mmcore.layers.vocabulary import Embedding
from mmcore_kernels import StateArray

__all__ = [
    "MLP",
    "Angles",
    "Batch",
    "ClipTower",
    "CrossAttention",
    "Decoder",
    "DecoderLayer",
    "DraftHead",
    "Embedding",
    "Encoder",
    "Experts",
    "GatedDeltaNet",
    "GatedMLP",
    "Layer",
    "LayerNorm",
    "LayerState",
    "Linear",
    "MergingTower",
    "Model",
    "NativeResolutionTower",
    "PackedAttention",
    "PagedAttention",
    "PagedState",
    "PatchEmbedding",
    "RMSNorm",
    "RecurrentState",
    "Rotary",
    "RowParallelLinear",
    "SelfAttention",
    "SharedState",
    "SiglipTower",
    "SparseMLP",
    "Stages",
    "StateArray",
    "VisionLayer",
    "Weights",
    "gate",
    "normalise",
    "rotate",
]
