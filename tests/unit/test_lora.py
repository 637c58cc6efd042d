"""LoRA against PEFT."""

import oracle
import pytest
import tiny
import torch
from actors import DPO, PP2, TP2, build, make_pairs, oracle_loss, products_by_torch
from peft import PeftModel
from ranks import on_ranks
from runs import assert_same_run, logged, spy, train, weights
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForSequenceClassification

from nemo_rlhf.actor.megatron_actor import MegatronActor
from nemo_rlhf.actor.settings import ActorSettings, OptimSettings
from nemo_rlhf.errors import UserError
from nemo_rlhf.pretrained import Pretrained

LORA = {"lora_rank": 3, "lora_alpha": 5.0}
OPTIM = OptimSettings(clip_grad=0)
PAIRS = make_pairs(2)


def three_steps(world, path, layout, folder):
    """Leaves the adapter from before the first step, a checkpoint from before the last, and the results."""
    actor, source = build(world, path, layout, OPTIM), Pretrained(path)

    def export(name):
        adapter = actor.adapter()
        world.once(lambda: source.export_adapter(adapter, folder / name))

    export("initial")
    initial = actor.logprobs(PAIRS)
    with products_by_torch():  # the last step takes our kernel's
        actor = build(world, path, layout, OPTIM)
        norms = [actor.train(PAIRS, DPO, lr=1e-2)["grad_norm"] for _ in range(2)]
    actor.save(str(folder / "saved"))
    actor = build(world, path, layout, OPTIM)
    actor.load(str(folder / "saved"))
    norms.append(actor.train(PAIRS, DPO, lr=1e-2)["grad_norm"])
    export("trained")
    with actor.without_adapter():
        assert_close(actor.logprobs(PAIRS), initial, atol=0, rtol=0)
    results = norms, actor.logprobs(PAIRS), dict(actor.weights())
    world.once(lambda: torch.save(results, folder / "results"))


@pytest.mark.parametrize(
    ("ranks", "family", "layout"),
    [
        (4, "qwen2", TP2 | PP2 | {"lora_targets": ("q_proj", "v_proj", "up_proj", "down_proj")}),
        (4, "llama3", TP2 | {"sequence_parallel": True, "recompute_activations": True}),
        (2, "qwen3_moe", TP2),
    ],
    ids=["tp2_pp2", "tp2_dp2_sp_recompute", "experts"],
)
def test_training_matches_pefts(world, tmp_path, ranks, family, layout):
    path = tiny.write_model(tmp_path / "model", **tiny.FAMILIES[family])
    (tmp_path / "saved").mkdir()
    on_ranks(ranks, three_steps, path, LORA | layout, tmp_path)
    norms, logprobs, merged = torch.load(tmp_path / "results")

    model, expected_norms = PeftModel.from_pretrained(oracle.load(path), tmp_path / "initial", is_trainable=True), []
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-2, weight_decay=0)
    for _ in range(3):
        optimizer.zero_grad()
        oracle_loss(model, PAIRS, "dpo").backward()
        expected_norms.append(torch.nn.utils.get_total_norm([weight.grad for weight in trained]).item())
        optimizer.step()
    assert norms == pytest.approx(expected_norms, rel=1e-3)

    exported = PeftModel.from_pretrained(oracle.load(path), tmp_path / "trained")
    for peer, tolerance in [(model, 2e-3), (exported, 5e-5)]:
        expected = [[oracle.logprobs(peer, pair.prompt, reply) for reply in pair.completions] for pair in PAIRS]
        assert_close(logprobs, expected, atol=tolerance, rtol=0)
    assert_close(merged, oracle.stored(exported.merge_and_unload().named_parameters()), atol=1e-6, rtol=0)

    if family != "qwen3_moe":  # this process has its layout, and a checkpoint suits any
        alone = build(world, path, LORA | {"lora_targets": layout.get("lora_targets")}, OPTIM)
        alone.load(str(tmp_path / "saved"))
        alone.train(PAIRS, DPO, lr=1e-2)
        assert_close(dict(alone.weights()), merged, atol=1e-4, rtol=0)


def test_self_rewarding_resumes_exactly_and_leaves_a_merged_model_and_an_adapter(world, files, tmp_path):
    train(world, files, tmp_path / "whole", "model.lora_rank=4")
    for steps in (2, -1):
        train(world, files, tmp_path / "parts", f"model.lora_rank=4 trainer.max_steps={steps}")
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    adapted = PeftModel.from_pretrained(oracle.load(files / "model"), tmp_path / "whole/model/adapter")
    merged, base = (oracle.load(folder / "model") for folder in (tmp_path / "whole", files))
    found = [oracle.next_probabilities(model, range(9)).log() for model in (adapted, merged, base)]
    assert (found[0] - found[1]).abs().max() < 1e-4 < 0.01 < (found[0] - found[2]).abs().max()
    assert torch.equal(*(weights(one)["model.embed_tokens.weight"] for one in (tmp_path / "whole", files)))


@pytest.mark.parametrize("method", ["grpo", "ppo"])
def test_the_reference_is_the_model_with_its_adapter_off(world, files, tmp_path, method):
    """An interval that never ends keeps a frozen copy, which must then be the same reference."""
    in_loss = "algorithm.kl_in=loss" * (method == "ppo")
    for name, more in [("off", ""), ("copy", "algorithm.reference_interval=100")]:
        settings = f"model.lora_rank=4 algorithm.beta=0.1 optim.lr=1e-2 {more} {in_loss}"
        with spy(MegatronActor, "__init__") as built:
            train(world, files, tmp_path / name, settings, method)
        assert built.call_count == 1 + (method == "ppo") + (name == "copy")
    assert_close(weights(tmp_path / "off"), weights(tmp_path / "copy"), atol=0, rtol=0)
    kl = [value for _, value in logged(tmp_path / "off", "train/kl")]
    assert kl[0] == pytest.approx(0, abs=1e-6) and abs(kl[-1]) > 1e-4


def test_a_reward_models_adapter_carries_its_head(world, files, tmp_path):
    train(world, files, tmp_path, "model.lora_rank=4", "reward_model")
    base = AutoModelForSequenceClassification.from_pretrained(files / "model", num_labels=1)
    merged = AutoModelForSequenceClassification.from_pretrained(tmp_path / "model")
    adapted, ids = PeftModel.from_pretrained(base, tmp_path / "model/adapter"), torch.arange(3, 20)[None]
    assert_close(adapted(ids).logits, merged(ids).logits)
    assert load_file(tmp_path / "model/model.safetensors")["score.weight"].abs().max() > 0


def test_settings_that_cannot_apply_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"without model\.lora_rank"):
        ActorSettings(path="", lora_alpha=8)
    config = Pretrained(tiny.write_model(tmp_path, **tiny.EXPERTS)).config
    with pytest.raises(UserError, match="has up_proj, and experts take no adapters"):
        ActorSettings(path="", lora_rank=4, lora_targets=("up_proj",)).check_layout(config, 1)
