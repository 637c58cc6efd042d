"""How a model was made, in a form that can be passed on."""

from collections.abc import Mapping
from typing import Any

import yaml

from nemo_rlhf.training.sharing import NOT_SHARED, for_sharing

METHOD_NAMES = {
    "self_rewarding": "[Self-Rewarding](https://arxiv.org/abs/2401.10020)",
    "meta_rewarding": "[Meta-Rewarding](https://arxiv.org/abs/2407.19594)",
    "dpo": "[DPO](https://arxiv.org/abs/2305.18290)",
    "online_dpo": "[online DPO](https://arxiv.org/abs/2402.04792)",
    "grpo": "[GRPO](https://arxiv.org/abs/2402.03300)",
    "ppo": "[PPO](https://arxiv.org/abs/1707.06347)",
    "reward_model": "training as a Bradley-Terry reward model",
    "sft": "supervised fine-tuning",
}


def model_card(description: Mapping[str, Any], iteration: int, steps: int) -> str:
    public = for_sharing(description)
    header: dict[str, Any] = {"library_name": "transformers"}
    header["pipeline_tag"] = "text-classification" if description["method"] == "reward_model" else "text-generation"
    header["tags"] = ["nemo_rlhf", description["method"]]
    base = "a local model"
    if revision := description["model_revision"]:
        header["base_model"] = description["model"]["path"]
        base = f"`{header['base_model']}` (revision `{revision}`)"

    made = f"{base} after {steps} steps of {METHOD_NAMES[description['method']]} with nemo_rlhf."
    if "seed_stage" in description:
        made += " " + _iterations(public, iteration)
    if metric := description["trainer"]["select_by"]:
        made += f" Of each iteration's steps, the one with the best `{metric}` was kept."
    return (
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---\n\n# How this model was made\n\nThis is {made}\n\n"
        "The run's settings follow, with the SHA-256 of its inputs and the versions of its code.\n\n"
        f"````yaml\n{yaml.safe_dump(public, sort_keys=False, allow_unicode=True)}````\n"
    )


def _iterations(description: Mapping[str, Any], last: int) -> str:
    if last == 0:
        return "It has had the seed stage alone."
    judge = "the model itself"
    if judge_model := description["judge"]["model"]:
        judge = "another model" if judge_model == NOT_SHARED else f"`{judge_model}`"
    labeller = judge if description["rewards"] == ["judge"] else "the `rewards` below"
    text = f"It comes from iteration {last}. Its preference pairs were labelled by {labeller}"
    text += ", or by a verifier where one applied." if description["judge"]["verifier"] else "."
    if description["branch"]["run"]:
        text += f" The steps count from iteration {description['branch']['iteration']} of another run."
    return text
