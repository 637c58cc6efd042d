"""The online methods on the demo's task, with the checker as their reward. `reward_model` learns one, and PPO uses it.

From the repository's root: python examples/constraints/online.py online_dpo|grpo|ppo|reward_model [key=value ...]
"""

import sys
from pathlib import Path

from prepare import Data
from run import folder_of, train
from scores import CHECKER

from nemo_rlhf.evaluation.intervals import paired_difference
from nemo_rlhf.evaluation.report.summary import RunSummary
from nemo_rlhf.training.run_folder import RunFolder

DATA = Data(Path("results/online-data"), ["no_commas"])
REWARD_MODEL = "results/reward_model/model"


def learn(method: str, name: str, *settings: str) -> None:
    DATA.prompts("train", 512)
    DATA.prompts("validation", 128)
    settings = f"exp_manager.explicit_log_dir=results/{name}", *settings
    train(method, f"constraints_{method}", *settings)

    run = RunSummary(RunFolder(folder := folder_of(name, list(settings))))
    print("\nOn held-out topics and wordings, with 95% intervals:")
    for metric in sorted(one for one in run.observations if one.startswith(("val/rewards/", "val/length"))):
        (before, after), observed = run.figures[metric].values(), run.observations[metric]
        print(
            f"  {metric:20} {before:.2f} → {after:.2f}, a change of {paired_difference(observed[1], observed[0]):+.2f}"
        )
    print(f"Report: {folder / 'report.html'}")


def learn_from_a_reward_model(*settings: str) -> None:
    DATA.contrasting_pairs(own_replies=256, count=400)
    DATA.judge_pairs("validation", 96)
    train("reward_model", "constraints_reward_model")
    rewards = f"rewards=[{REWARD_MODEL}]", f"critic.path={REWARD_MODEL}", f"validation.rewards=[{CHECKER}]"
    learn("ppo", "ppo-from-reward_model", *rewards, *settings)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["online_dpo" | "grpo" | "ppo" as method, *settings]:
            learn(method, method, *settings)
        case ["reward_model", *settings]:
            learn_from_a_reward_model(*settings)
        case _:
            sys.exit(__doc__)
