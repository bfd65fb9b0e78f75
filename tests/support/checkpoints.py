"""Tiny checkpoints with random weights, written by transformers."""

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

# From its own module, because transformers 5.17 hides it where torchvision is not installed.
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from mmcore.testing import randomise

CORPUS = [
    "the quick brown fox jumps over the lazy dog\n\n",
    "what is in this picture? user assistant",
]
SPECIALS = ["<pad>", "<s>", "</s>", "<image>", "<fake_token_around_image>", "<global-img>"]
SPECIALS += [
    "<end_of_utterance>",
    *(f"<row_{r}_col_{c}>" for r in range(1, 7) for c in range(1, 7)),
]
VOCABULARY = 384
TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
STRING_TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role + ': ' + m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
PARTS_TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def byte_level_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=SPECIALS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.add_tokens([f"filler{i}" for i in range(VOCABULARY - tokenizer.get_vocab_size())])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", pad_token="<pad>"
    )


def write_text_model(folder, architecture="Llama", shard_size="1GB", **changes):
    config = getattr(transformers, f"{architecture}Config")(**{**TEXT, **changes})
    model = randomise(getattr(transformers, f"{architecture}ForCausalLM")(config))
    model.save_pretrained(folder, max_shard_size=shard_size)
    tokenizer = byte_level_tokenizer()
    tokenizer.chat_template = STRING_TEMPLATE
    tokenizer.save_pretrained(folder)
    return str(folder)


def write_vision_model(folder, text_changes=(), **vision_changes):
    """Up to 3 x 3 tiles of 32 pixels, each 16 tokens."""
    tokenizer = byte_level_tokenizer()
    vision = {
        "hidden_size": 40,
        "intermediate_size": 72,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "image_size": 32,
        "patch_size": 4,
        **vision_changes,
    }
    config = transformers.Idefics3Config(
        text_config={"model_type": "llama", **TEXT, **dict(text_changes)},
        vision_config=vision,
        image_token_id=SPECIALS.index("<image>"),
        scale_factor=2,
        pad_token_id=0,
    )
    randomise(transformers.Idefics3ForConditionalGeneration(config)).save_pretrained(folder)
    tile = vision["image_size"]
    images = Idefics3ImageProcessorPil(
        size={"longest_edge": 3 * tile}, max_image_size={"longest_edge": tile}
    )
    tokens = (tile // vision["patch_size"] // 2) ** 2
    processor = transformers.Idefics3Processor(images, tokenizer, tokens, PARTS_TEMPLATE)
    processor.save_pretrained(folder)
    return str(folder)
