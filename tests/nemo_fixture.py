"""A `.nemo` archive as NeMo's Llama converter and `NLPSaveRestoreConnector` lay it out, saved at TP 2.

It shares nothing with nemo_rlhf.nemo_archive. `python tests/nemo_fixture.py FOLDER` writes FOLDER/llama.nemo.
"""

import io
import json
import sys
import tarfile
from pathlib import Path

import sentencepiece
import torch
import yaml
from transformers import LlamaConfig, LlamaForCausalLM

VOCABULARY, PADDED, LAYERS, HEADS, GROUPS, HEAD_SIZE = 330, 512, 2, 4, 2, 8
TOKENIZER_FILE = "5f1c0d2e9a7b4c3d8e6f1a2b3c4d5e6f_tokenizer.model"
CONFIG = {
    "target": "nemo.collections.nlp.models.language_modeling.megatron_gpt_model.MegatronGPTModel",
    "mcore_gpt": True,
    "tensor_model_parallel_size": 2,
    "encoder_seq_length": 4096,
    "max_position_embeddings": "${.encoder_seq_length}",
    "num_layers": LAYERS,
    "hidden_size": 32,
    "ffn_hidden_size": 48,
    "num_attention_heads": HEADS,
    "num_query_groups": GROUPS,
    "kv_channels": None,
    "apply_query_key_layer_scaling": True,
    "normalization": "rmsnorm",
    "layernorm_epsilon": 1e-3,
    "make_vocab_size_divisible_by": 128,
    "bias": False,
    "activation": "fast-swiglu",
    "position_embedding_type": "rope",
    "rotary_base": 5000.0,
    "share_embeddings_and_output_weights": False,
    "tokenizer": {"library": "sentencepiece", "type": None, "model": f"nemo:{TOKENIZER_FILE}"},
}


def llama(tied=False, **rope):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        num_key_value_heads=GROUPS,
        max_position_embeddings=4096,
        rms_norm_eps=1e-3,
        initializer_range=0.2,
        tie_word_embeddings=tied,
        rope_parameters={"rope_type": "default", "rope_theta": 5000.0} | rope,
    )
    model = LlamaForCausalLM(config)
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data.uniform_(0.5, 1.5)
    return model


def sentencepiece_model(**options):
    """Trained with Llama 2's options."""
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["The quick brown fox asked what follows, and the user said hello there."] * 9),
        model_writer=file,
        **{
            "vocab_size": VOCABULARY,
            "model_type": "bpe",
            "byte_fallback": True,
            "normalization_rule_name": "identity",
            "remove_extra_whitespaces": False,
            "num_threads": 1,
            "minloglevel": 2,
        }
        | options,
    )
    return file.getvalue()


def tensors(model):
    """By key: the tensor, and the number of chunks along each of its axes."""

    def padded(weight):
        return torch.cat([weight, torch.ones(PADDED - VOCABULARY, 32, dtype=weight.dtype)]), (2, 1)

    def qkv(layer):
        q, k, v = (getattr(layer.self_attn, f"{name}_proj").weight.split(HEAD_SIZE) for name in "qkv")
        shared = HEADS // GROUPS
        return torch.cat([head for g in range(GROUPS) for head in (*q[g * shared : (g + 1) * shared], k[g], v[g])])

    stacked = {
        "self_attention.linear_qkv.layer_norm_weight": (lambda layer: layer.input_layernorm.weight, (1,)),
        "self_attention.linear_qkv.weight": (qkv, (2, 1)),
        "self_attention.linear_proj.weight": (lambda layer: layer.self_attn.o_proj.weight, (1, 2)),
        "mlp.linear_fc1.layer_norm_weight": (lambda layer: layer.post_attention_layernorm.weight, (1,)),
        "mlp.linear_fc1.weight": (lambda x: torch.cat([x.mlp.gate_proj.weight, x.mlp.up_proj.weight]), (4, 1)),
        "mlp.linear_fc2.weight": (lambda layer: layer.mlp.down_proj.weight, (1, 2)),
    }
    found = {
        f"model.decoder.layers.{key}": (torch.stack(list(map(take, model.model.layers))), (LAYERS, *grid))
        for key, (take, grid) in stacked.items()
    }
    found["model.embedding.word_embeddings.weight"] = padded(model.model.embed_tokens.weight)
    found["model.decoder.final_layernorm.weight"] = model.model.norm.weight, (1,)
    if not model.config.tie_word_embeddings:
        found["model.output_layer.weight"] = padded(model.lm_head.weight)
    return {key: (tensor.detach(), grid) for key, (tensor, grid) in found.items()}


def chunks(tensor, grid):
    pieces = {(): tensor}
    for axis, count in enumerate(grid):
        pieces = {(*at, n): part for at, piece in pieces.items() for n, part in enumerate(piece.chunk(count, axis))}
    return {at: piece.clone(memory_format=torch.contiguous_format) for at, piece in pieces.items()}


def save_zarr(folder, named):
    for key, (tensor, grid) in named.items():
        (folder / key).mkdir()
        for at, piece in chunks(tensor, grid).items():
            (folder / key / ".".join(map(str, at))).write_bytes(bytes(piece.view(torch.uint8).numpy()))
        dtype = "bfloat16" if tensor.dtype == torch.bfloat16 else "<f4"
        header = {"chunks": piece.shape, "shape": tensor.shape, "dtype": dtype, "order": "C", "zarr_format": 2}
        (folder / key / ".zarray").write_text(json.dumps(header | dict.fromkeys(["compressor", "filters"])))
    (folder / "metadata.json").write_text('{"sharded_backend": "zarr", "sharded_backend_version": 1}')


def save_torch_dist(world, folder, named):
    """By Megatron-Core itself, on a rank."""
    from megatron.core import dist_checkpointing as dc
    from megatron.core.dist_checkpointing.strategies import torch as _torch_format  # noqa: F401

    from nemo_rlhf.actor import cpu

    cpu.install()
    state = {
        f"{key}{at}": dc.ShardedTensor.from_rank_offsets(key, piece, *zip(range(len(at)), at, grid, strict=True))
        for key, (tensor, grid) in named.items()
        for at, piece in chunks(tensor, grid).items()
    }
    state["fp8"] = dc.mapping.ShardedObject("model.decoder.final_layernorm._extra_state", None, (1,), (0,))
    dc.save(state, str(folder))


def lay_out(folder, named, save=save_zarr, **config):
    (folder / "model_weights").mkdir(parents=True)
    save(folder / "model_weights", named)
    (folder / "model_config.yaml").write_text(yaml.safe_dump(CONFIG | config))
    (folder / TOKENIZER_FILE).write_bytes(sentencepiece_model())
    return folder


def pack(folder, mode="w:"):
    with tarfile.open(folder.with_suffix(".nemo"), mode) as tar:
        tar.add(folder, arcname=".")
    return folder.with_suffix(".nemo")


if __name__ == "__main__":
    pack(lay_out(Path(sys.argv[1]) / "llama", tensors(llama())))
