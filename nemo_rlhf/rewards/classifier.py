"""A transformers model's one number for each of many texts."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface

from nemo_rlhf.attention import Attention, attention_by_layer
from nemo_rlhf.attention.packing import in_prefix_order, pack, padded, within_budget
from nemo_rlhf.data.settings import TOKEN_BUDGET
from nemo_rlhf.dispatch import padded_length
from nemo_rlhf.families import family_of, is_supported
from nemo_rlhf.records import Example, Tokens, as_tokens

TREE_ATTENTION = "prefix_tree"


@torch.no_grad()
def classify(model: Any, texts: Sequence[Tokens]) -> list[float]:
    """A model of a family that the actor knows reads what the texts share only once."""
    batches, run = (_by_prefix, _as_tree) if is_supported(model.config) else (_by_length, _as_padded_rows)
    numbers = np.empty(len(texts))
    for batch in batches(texts, TOKEN_BUDGET[model.device.type]):
        numbers[batch] = run(model, [texts[place] for place in batch])[:, 0].tolist()
    return numbers.tolist()


def _as_examples(texts: Sequence[Tokens]) -> list[Example]:
    return [Example(text, (as_tokens([0]),)) for text in texts]  # with a dummy reply, the last token is read out


def _by_prefix(texts: Sequence[Tokens], budget: int) -> Iterator[list[int]]:
    return iter(within_budget(in_prefix_order(_as_examples(texts)), budget))


def _as_tree(model: Any, texts: list[Tokens]) -> Tensor:
    tree = pack(_as_examples(texts))
    length = padded_length(len(tree.tokens), model.dtype, model.device, by_torch=True)
    tokens, positions = (padded(array, length, model.device)[None] for array in (tree.tokens, tree.positions))
    by_layer = attention_by_layer(tree.segments, length, model.device, family_of(model.config).windows(model.config))
    usual, model.config._attn_implementation = model.config._attn_implementation, TREE_ATTENTION
    states = model.model(tokens, position_ids=positions, by_layer=by_layer).last_hidden_state
    model.config._attn_implementation = usual
    return model.score(states[0, tree.readouts])


def _attend(
    layer: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, by_layer: list[Attention], **__: Any
) -> tuple[Tensor, None]:
    return by_layer[layer.layer_idx](query[0].transpose(0, 1), key[0], value[0])[None], None


AttentionInterface.register(TREE_ATTENTION, _attend)


def _by_length(texts: Sequence[Tokens], budget: int) -> Iterator[list[int]]:
    """Of like lengths, so that there is little padding."""
    places = sorted(range(len(texts)), key=lambda place: -len(texts[place]))
    while places:
        longest = len(texts[places[0]])
        size = min(max(1, budget // longest), sum(len(texts[place]) >= 0.8 * longest for place in places))
        yield places[:size]
        places = places[size:]


def _as_padded_rows(model: Any, texts: list[Tokens]) -> Tensor:
    # transformers reads the last token that is not padding, and a model's own pad token may be its last real one.
    ends, width = {int(text[-1]) for text in texts}, max(map(len, texts))
    model.config.pad_token_id = padding = min(set(range(len(ends) + 1)) - ends)
    ids = pad_sequence(list(map(torch.tensor, texts)), batch_first=True, padding_value=padding)
    mask = torch.arange(width) < torch.tensor([[len(text)] for text in texts])
    return model(input_ids=ids.to(model.device, torch.long), attention_mask=mask.to(model.device, torch.long)).logits
