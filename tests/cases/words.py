"""A real tokenizer and a real table of text, made without a download."""

import random


def word_tokenizer(size):
    import tokenizers
    import transformers

    words = ["[PAD]", "[UNK]", "[EOS]", *(f"w{number}" for number in range(3, size))]
    numbers = {word: number for number, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, "[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="[PAD]",
        unk_token="[UNK]",
        eos_token="[EOS]",
        padding_side="left",
        model_input_names=["input_ids", "attention_mask"],
    )


def sentences(column):
    import datasets
    import pyarrow

    draw = random.Random(0)
    texts = [" ".join(f"w{draw.randrange(3, 50)}" for _ in range(6)) for _ in range(32)]
    return datasets.Dataset(pyarrow.table({column: texts}), fingerprint=column)
