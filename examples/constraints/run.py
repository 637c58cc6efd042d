"""`make demo` and `make experiment`: write the data, train, and say what the model has learned.

From the repository's root: python examples/constraints/run.py demo|experiment [key=value ...]
"""

import sys
from pathlib import Path

import task
from prepare import Data, nemo_rlhf
from scores import print_table, score_on_test_split

from nemo_rlhf.evaluation.intervals import paired_difference
from nemo_rlhf.evaluation.report.summary import RunSummary
from nemo_rlhf.training.run_folder import RunFolder

DEMO_DATA = Data(Path("results/demo-data"), ["no_commas"])
EXPERIMENT_DATA = Data(Path("results/experiment-data"), list(task.RULES))
DEMO_CURRICULUM = [
    (30, "any any any any"),
    (14, "any too_short judgment instructions"),
    (10, "any judgment instructions instructions"),
    (10, "any too_short instructions instructions"),
]
EXPERIMENT_CURRICULUM = [
    (40, "no_commas no_commas no_commas no_commas"),
    (55, "include_word avoid_word quoted any"),
    (35, "off_topic off_topic off_topic avoid_word"),
    (26, "cut_off too_short too_short quoted"),
    (50, "flaw flaw flaw any"),
    (20, "quoted quoted include_word flaw"),
    (40, "flaw flaw meta any"),
    (30, "flaw flaw any instructions"),
    (24, "flaw meta any instructions"),
    (20, "flaw any instructions instructions"),
]


def train(method: str, name: str, *settings: str, ranks: int = 1) -> None:
    nemo_rlhf("train", method, "--config-path", "examples/conf", "--config-name", name, *settings, ranks=ranks)


def demo(settings: list[str]) -> None:
    DEMO_DATA.prompts("train", 192)
    DEMO_DATA.prompts("validation", 128)
    DEMO_DATA.seed_examples(own_replies=256, curriculum=DEMO_CURRICULUM)
    train("self_rewarding", "demo", *settings)

    run = RunSummary(RunFolder(folder_of("demo", settings)))
    rates, last = run.figures["val/reward"], max(run.figures["val/reward"])
    gain = paired_difference(run.observations["val/reward"][last], run.observations["val/reward"][0])
    print("\nPass rate on held-out topics and wordings, with 95% intervals:")
    print(f"  at the start           {rates[-1]:.0%}")
    print(f"  before self-rewarding  {rates[0]:.0%}")
    print(f"  after {last} iterations     {rates[last]:.0%}")
    print(f"  gain                   {gain:+.0%}")
    print(f"Report: {folder_of('demo', settings) / 'report.html'}")


def experiment(settings: list[str]) -> None:
    EXPERIMENT_DATA.prompts("train", 768)
    EXPERIMENT_DATA.prompts("validation", 128)
    EXPERIMENT_DATA.judge_pairs("validation", 96)
    EXPERIMENT_DATA.seed_examples(own_replies=1100, curriculum=EXPERIMENT_CURRICULUM)
    train("self_rewarding", "experiment", *settings)

    folder = folder_of("experiment", settings)
    models = sorted(folder.glob("iteration_*/model"), key=lambda model: int(model.parent.name.partition("_")[2]))
    print_table({model.parent.name: score_on_test_split(model, EXPERIMENT_DATA) for model in models})
    print(f"Report: {folder / 'report.html'}")


def folder_of(name: str, settings: list[str]) -> Path:
    given = dict(setting.partition("=")[::2] for setting in settings)
    return Path(given.get("exp_manager.explicit_log_dir", f"results/{name}")).expanduser()


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["demo", *settings]:
            demo(settings)
        case ["experiment", *settings]:
            experiment(settings)
        case _:
            sys.exit(__doc__)
