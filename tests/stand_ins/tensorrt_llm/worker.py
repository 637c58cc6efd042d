"""One GPU's worker: a Llama with fused weights, a prefix cache in blocks, and a sampler with one random stream."""

import json
import os
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu

BLOCK = 32


def device_ids(count):
    if torch.cuda.is_available():
        return [f"GPU-{torch.cuda.get_device_properties(index).uuid}" for index in range(count)]
    visible = os.environ["CUDA_VISIBLE_DEVICES"]
    return [f"GPU-{int(gpu)}" for gpu in visible.split(",")[:count]] if visible else ["CPU"] * count


class Llama(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config = SimpleNamespace(**config)
        width, inner = config.hidden_size, config.intermediate_size
        queries, keys = (heads * config.head_dim for heads in (config.num_attention_heads, config.num_key_value_heads))
        self.parts, self.weights = {}, nn.ModuleDict()
        self._fuse("embed", {"model.embed_tokens": config.vocab_size}, width)
        self._fuse("norm", {"model.norm": width})
        if not config.tie_word_embeddings:
            self._fuse("head", {"lm_head": config.vocab_size}, width)
        for n in range(config.num_hidden_layers):
            layer = f"model.layers.{n}"
            attention, mlp = f"{layer}.self_attn", f"{layer}.mlp"
            self._fuse(f"norm_a{n}", {f"{layer}.input_layernorm": width})
            self._fuse(f"qkv{n}", {f"{attention}.{p}_proj": queries if p == "q" else keys for p in "qkv"}, width)
            self._fuse(f"out{n}", {f"{attention}.o_proj": width}, queries)
            self._fuse(f"norm_m{n}", {f"{layer}.post_attention_layernorm": width})
            self._fuse(f"gate_up{n}", {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}, width)
            self._fuse(f"down{n}", {f"{mlp}.down_proj": width}, inner)
        self.frequencies = config.rope_parameters["rope_theta"] ** -(
            torch.arange(0, config.head_dim, 2) / config.head_dim
        )

    def _fuse(self, key, parts, *columns):
        self.weights[key], start = nn.Module(), 0
        random = torch.randn(sum(parts.values()), *columns, dtype=getattr(torch, self.config.dtype))
        self.weights[key].weight = nn.Parameter(random, requires_grad=False)
        for name, rows in parts.items():
            self.parts[f"{name}.weight"] = key, slice(start, start := start + rows)

    def forward(self, tokens, past):
        """The last token's logits, and [layer, key or value, head, token, dim] for all the tokens so far."""
        w, config = {key: held.weight for key, held in self.weights.items()}, self.config
        seen = 0 if past is None else past.shape[3]
        positions = torch.arange(seen, seen + len(tokens))
        turn = torch.polar(torch.ones(()), positions[:, None] * self.frequencies)
        hidden, states = w["embed"][tokens], []

        def norm(key):
            return rms_norm(hidden, w[key].shape, w[key], config.rms_norm_eps)

        def rotate(heads):
            turned = torch.complex(*heads.float().chunk(2, dim=-1)) * turn
            return torch.cat([turned.real, turned.imag], dim=-1).to(heads.dtype)

        for n in range(config.num_hidden_layers):
            fused = (norm(f"norm_a{n}") @ w[f"qkv{n}"].T).unflatten(1, (-1, config.head_dim)).transpose(0, 1)
            query, key, value = fused.split([config.num_attention_heads, *[config.num_key_value_heads] * 2])
            fresh = torch.stack([rotate(key), value])
            states.append(fresh if past is None else torch.cat([past[n], fresh], dim=2))
            causal = torch.arange(seen + len(tokens)) <= positions[:, None]
            mixed = scaled_dot_product_attention(rotate(query), *states[n], causal, enable_gqa=True)
            hidden = hidden + mixed.transpose(0, 1).flatten(1) @ w[f"out{n}"].T
            gate, up = (norm(f"norm_m{n}") @ w[f"gate_up{n}"].T).chunk(2, dim=-1)
            hidden = hidden + (silu(gate) * up) @ w[f"down{n}"].T
        return (norm("norm")[-1] @ w.get("head", w["embed"]).T).float(), torch.stack(states)


class Worker:
    def __init__(self, args, device_id):
        self.args, self.device_id, self.refits, self.buckets = args, device_id, 0, 0
        self.device = torch.device(f"cuda:{device_id}" if torch.cuda.is_available() else "cpu")
        with self.device:
            self.model = Llama(json.loads((Path(args.model) / "config.json").read_text()))
        self.prefixes, self.parked = {}, set()
        self.engine = SimpleNamespace(
            model_engine=SimpleNamespace(model=self.model),
            sampler=SimpleNamespace(_global_seed=42, _generator=None),
            control_action=nullcontext,
            reset_prefix_cache=lambda: None if self.has_fault("keep_prefixes") else self.prefixes.clear(),
        )
        self.wakeup({"kv_cache"})

    def has_fault(self, name):
        fault, _, refit = os.environ.get("STAND_IN_FAULT", "").partition(":")
        return fault == name and self.refits >= int(refit)

    @property
    def resident_bytes(self):
        weights = sum(weight.nbytes for weight in self.model.parameters()) * ("model_weights" not in self.parked)
        return weights // self.args.tensor_parallel_size + self.pool.nbytes

    def sleep(self, tags):
        if "kv_cache" in tags and self.args.kv_cache_config.use_kv_cache_manager_v2:
            raise ValueError("This manager's pools cannot sleep")
        self.parked, modes = set(tags), self.args.sleep_config.restore_modes
        if "model_weights" in tags and modes.get("model_weights") == "NONE":
            for weight in self.model.parameters():
                weight.normal_()
        if "model" in tags and modes.get("model") == "NONE":
            self.model.frequencies.normal_()
        if "kv_cache" in tags and not self.has_fault("leak"):
            self.prefixes = {prefix: torch.randn_like(held) for prefix, held in self.prefixes.items()}
            self.pool = torch.empty(0)
            if self.device.type == "cuda":
                torch.cuda.empty_cache()

    def wakeup(self, tags):
        self.parked -= tags
        if "kv_cache" in tags:
            config, like = self.model.config, next(self.model.parameters())
            numbers = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
            self.pool = like.new_empty(self.args.kv_cache_config.max_tokens, numbers // self.args.tensor_parallel_size)

    def load_bucket_of_weights(self, weights):
        self.refits, self.buckets = self.refits + (self.buckets == 0), self.buckets + 1
        if self.has_fault("refuse_bucket"):
            raise RuntimeError("CUDA error: invalid resource handle")
        if self.has_fault("skip_bucket") and self.buckets == 2:
            return
        for name, tensor in weights.items():
            if self.has_fault("swap_keys_and_values"):
                name = name.replace("k_proj", "?").replace("v_proj", "k_proj").replace("?", "v_proj")
            if name in self.model.parts:  # any other name is passed over in silence
                key, rows = self.model.parts[name]
                self.model.weights[key].weight[rows] = tensor

    def finish_refit(self):
        self.buckets = 0
        self.engine.reset_prefix_cache()

    def generate(self, prompt, params, steps):
        assert self.buckets == 0, "the hooks that follow loading have not run"
        cached = max((n for n in range(BLOCK, len(prompt), BLOCK) if tuple(prompt[:n]) in self.prefixes), default=0)
        past, fresh = self.prefixes.get(tuple(prompt[:cached])), prompt[cached:]
        output = SimpleNamespace(token_ids=[], logprobs=[], generation_logits=None, finish_reason="length")
        all_logits = []
        for step in range(steps):
            with self.device:
                logits, past = self.model(fresh, past)
            all_logits.append(logits.cpu())
            logits, seen = all_logits[-1].clone(), [*prompt, *output.token_ids]
            logits[seen] *= params.repetition_penalty ** -logits[seen].sign()
            token, logprobs = self._sample(logits, params)
            fresh = [token]
            output.token_ids.append(token)
            if params.logprobs is not None:
                shown = [*logprobs.topk(params.logprobs).indices.tolist(), token]
                output.logprobs.append({one: SimpleNamespace(logprob=logprobs[one].item()) for one in shown})
            if not params.ignore_eos and token in (params.end_id, *(params.stop_token_ids or [])):
                output.finish_reason = "stop" if step + 1 < steps else "length"
                if token != params.end_id and not params.include_stop_str_in_output:
                    output.token_ids.pop()
                break
        if params.return_generation_logits and not self.has_fault("no_logits"):
            output.generation_logits = torch.stack(all_logits)
        if self.args.kv_cache_config.enable_block_reuse:
            self.prefixes |= {tuple(prompt[:n]): past[:, :, :, :n] for n in range(BLOCK, len(prompt) + 1, BLOCK)}
        return output, cached

    def _sample(self, logits, params):
        if params.is_greedy:
            return int(logits.argmax()), logits.log_softmax(-1)
        ranked, order = (logits / (params.temperature or 1)).sort(descending=True)
        ranked[params.top_k or len(ranked) :] = -torch.inf
        if (params.top_p or 1) < 1:
            ranked[ranked.softmax(-1).cumsum(-1) - ranked.softmax(-1) >= params.top_p] = -torch.inf
        processed = torch.empty_like(logits).scatter_(0, order, ranked.log_softmax(-1))
        sampler = self.engine.sampler
        sampler._generator = sampler._generator or torch.Generator().manual_seed(sampler._global_seed)
        token = int(torch.multinomial(processed.exp(), 1, generator=sampler._generator))
        return token, processed if params.logprobs_mode == "processed" else logits.log_softmax(-1)
