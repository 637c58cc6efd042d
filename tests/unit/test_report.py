"""The report, over run folders with known figures, and in a real browser."""

import csv
import shutil

import numpy as np
import pytest
import tiny
import yaml
from playwright.sync_api import expect, sync_playwright
from ranks import on_ranks
from runs import logged, train
from scipy.stats import permutation_test

from nemo_rlhf.cli.main import main
from nemo_rlhf.evaluation.report.diagnosis import describe_clean_run, diagnose
from nemo_rlhf.evaluation.report.summary import RunSummary
from nemo_rlhf.evaluation.significance import is_significant_change
from nemo_rlhf.training.run_folder import RunFolder

HOSTILE = (
    "</script><script>document.title = 'ran'</script><img src=x onerror=\"document.title = 'ran'\"><!-- {{ 7 * 7 }}"
)
PROMPTS = [[{"role": "user", "content": f"Question {n}"}] for n in range(30)]


def build_check(passed, accuracy=None):
    metrics = {"passed": float(passed), "noise": 0.25}
    if accuracy:
        metrics |= {"accuracy": accuracy, "accuracy_low": accuracy - 0.05, "accuracy_high": accuracy + 0.05}
    return {f"judge_check/{name}": value for name, value in metrics.items()}


PASSED = build_check(True, 0.9)
FAILED = build_check(False, 0.5)


def write_run(
    folder,
    rewards=(6, 12, 18),
    scores=(2, 3, 4),
    lengths=(10, 10, 10),
    right=(24, 24, 24),
    metrics=(),
    checks=(PASSED, PASSED, PASSED),
):
    """Two iterations. Each argument has a value for each model; `rewards` and `right` count prompts."""
    (folder / "validation").mkdir(parents=True)
    description = {"format_version": 1, "method": "meta_rewarding", "started": "2001-02-03", "model": {"path": "m"}}
    description |= {"data": {}, "judge": {"min_score": 0, "max_score": 5}, "sha256": {}, "versions": {}}
    (folder / "config.yaml").write_text(yaml.safe_dump(description))
    lines = []
    for model, (passing, score, length, correct) in enumerate(zip(rewards, scores, lengths, right, strict=True)):
        replies = [
            {"prompt": p, "completion": f"Model {model} to {n}: {HOSTILE}", "score": score}
            for n, p in enumerate(PROMPTS)
        ]
        validated = [reply | {"reward": float(n < passing), "length": length} for n, reply in enumerate(replies)]
        tiny.write_rows(folder / f"validation/step_{model}_replies.jsonl", validated)
        judged = [{"prompt": prompt, "scores": [n < correct, 0.5]} for n, prompt in enumerate(PROMPTS)]
        tiny.write_rows(folder / f"validation/step_{model}_judge.jsonl", judged)
        lines.append({"step": model, "iteration": max(model, 1), "val/reward": passing / 30} | checks[model])
        if model:
            lines[-1] |= {"train/loss": 0.5, "time/export": 1, "pairs/count": 29, "pairs/dropped/tie": 1}
            lines[-1] |= {"judge_pairs/count": 1, "meta_judge/count": 50, **dict(metrics)}
            (iteration := folder / f"iteration_{model}").mkdir()
            tiny.write_rows(iteration / "samples.jsonl", [reply | {"tokens": [0] * length} for reply in replies])
            judgments = {"chosen_judgments": [{"text": "Well put.", "score": 4}], "rejected_judgments": []}
            pairs = [
                {
                    "prompt": prompt,
                    "chosen": f"Good {model}.{n}",
                    "rejected": HOSTILE,
                    "kind": "reply" if n else "judge",
                }
                | judgments
                | {"chosen_rating": None if n else 1.25}
                for n, prompt in enumerate(PROMPTS)
            ]
            tiny.write_rows(iteration / "pairs.jsonl", pairs)
    tiny.write_rows(folder / "metrics.jsonl", lines)
    return folder


@pytest.mark.parametrize(
    ("run", "finding"),
    [
        ({}, None),
        ({"rewards": (6, 6, 7)}, "the verifier's does not"),
        ({"rewards": (6, 18, 17)}, "the verifier's does not"),
        ({"rewards": (6, 6, 6), "scores": (3, 3, 3)}, None),
        ({"scores": (2, 3, 4.8)}, "Scores saturate"),
        ({"lengths": (10, 11, 13)}, "Replies grow"),
        ({"lengths": (10, 9, 7)}, "Replies shrink"),
        ({"right": (28, 24, 15)}, "The judge gets worse"),
        ({"metrics": {"meta_judge/first_slot": 0.1}}, "towards the second slot"),
        ({"metrics": {"pairs/chosen_is_longer": 0.9}}, "towards the longer reply"),
        ({"rewards": (24, 18, 6), "scores": (3, 3, 3)}, "held-out reward falls"),
        ({"metrics": {"train/skipped": 1}}, "Steps were skipped"),
        ({"checks": ({}, {}, {})}, "The judge was not checked"),
        ({"checks": ({}, {}, PASSED)}, "not checked at first"),
        ({"checks": (PASSED, PASSED, FAILED)}, "The judge failed its check"),
        ({"checks": (FAILED, {}, {})}, "The judge failed its check"),
        ({"checks": (build_check(False), {}, {})}, "The judge failed its check"),
        ({"checks": [build_check(True)] * 3}, None),
    ],
)
def test_known_failures_are_pointed_out(tmp_path, run, finding):
    titles = [one["title"] for one in diagnose(RunSummary(RunFolder(write_run(tmp_path, **run))))]
    assert [finding in title for title in titles] == [True] if finding else titles == []


def summarize_metrics(directory, lines, method="grpo", **settings):
    description = {"format_version": 1, "method": method, "data": {}, "rewards": ["math_answer"]}
    if method in ("grpo", "ppo"):
        description["exp_manager"] = {"rollouts_interval": 10}
    (directory / "config.yaml").write_text(yaml.safe_dump(description | settings))
    rows = [{"step": step, "iteration": 1, "train/loss": 0.0} | line for step, line in enumerate(lines, 1)]
    tiny.write_rows(directory / "metrics.jsonl", rows)
    return RunSummary(RunFolder(directory))


def get_titles(summary):
    return [finding["title"] for finding in diagnose(summary)]


@pytest.mark.parametrize(
    ("method", "metric", "values", "expected"),
    [
        ("grpo", "tied", [1, 1], ["Every group is tied"]),
        ("grpo", "tied", [0.2] * 6 + [0.9, 1], ["Most groups are tied"]),
        ("grpo", "tied", [1, 1, 0.5, 0.5], []),
        ("ppo", "tied", [1, 1], []),
        ("ppo", "unscored", [0, 0.8], ["Most responses have no reward"]),
        ("grpo", "length", range(10, 34), ["Replies grow"]),
        ("grpo", "length", [10, 20, 10, 20], []),
    ],
)
def test_online_findings(tmp_path, method, metric, values, expected):
    summary = summarize_metrics(tmp_path, [{f"rollouts/{metric}": value} for value in values], method)
    assert get_titles(summary) == expected


def test_conclusion_names_only_settings_of_the_method(tmp_path):
    def get_conclusion(method, **settings):
        return describe_clean_run(summarize_metrics(tmp_path, [{}], method, **settings))

    data = {"validation": "held_out.jsonl"}
    assert "Without data.validation," in get_conclusion("grpo")
    assert "Without validation.rewards," in get_conclusion("grpo", data=data)
    assert "Without validation.reward," in get_conclusion("self_rewarding", data=data)
    assert "Without" not in get_conclusion("grpo", data=data, validation={"rewards": ["think_format"]})
    assert "None of the known failures" not in get_conclusion("dpo")


def test_failure_before_calibration_is_superseded(tmp_path):
    lines = [{"iteration": 0} | FAILED, {"iteration": 0} | PASSED]
    summary = summarize_metrics(tmp_path, lines, "self_rewarding", rewards=["judge"])
    assert get_titles(summary) == []
    assert summary.figures["judge_check/accuracy"] == {0: [0.9]}
    summary = summarize_metrics(tmp_path, lines[:1], "self_rewarding", rewards=["judge"])
    assert "50.0% [45.0%, 55.0%]" in diagnose(summary)[0]["text"]


def test_every_training_judge_needs_a_check(tmp_path):
    summary = summarize_metrics(tmp_path, [PASSED], rewards=["judge", "0.5*pairwise_judge"])
    (finding,) = diagnose(summary)
    assert "No check of pairwise_judge" in finding["text"]


def test_one_long_response_is_not_growth(tmp_path):
    path = write_run(tmp_path) / "validation/step_2_replies.jsonl"
    rows = tiny.read_rows(path)
    rows[0]["length"] = 500
    tiny.write_rows(path, rows)
    summary = RunSummary(RunFolder(tmp_path))
    assert summary.figures["val/length"][2][0] > 2 * summary.figures["val/length"][0][0]
    assert get_titles(summary) == []


@pytest.mark.parametrize("is_paired", [True, False])
def test_significance_matches_exact_permutation_test(is_paired):
    random = np.random.default_rng(0)
    outcomes = set()
    for shift in np.linspace(0, 3, 8):
        before = random.normal(0, 1, 7)
        after = random.normal(shift, 1, 7)
        permutation_type = "samples" if is_paired else "independent"
        p_value = permutation_test(
            (after, before), lambda x, y, axis: x.mean(axis) - y.mean(axis), permutation_type=permutation_type
        ).pvalue
        before_by_key = {key: [value] for key, value in enumerate(before)}
        after_by_key = {key: [value] for key, value in enumerate(after, 0 if is_paired else 7)}
        if abs(p_value - 0.05) > 0.01:  # the sampled test has a standard error of 0.005
            assert is_significant_change(after_by_key, before_by_key) == (p_value < 0.05)
            outcomes.add(p_value < 0.05)
    assert outcomes == {True, False}


def test_a_real_runs_report_has_its_figures_and_follows_select_by(files, tmp_path):
    (tmp_path / "peak.py").write_text(
        "values = iter([0, 1, 5, 2, 1, 1, 3])\ndef f(completions, **_):\n    return [next(values)] * len(completions)\n"
    )
    best = f"validation.reward={tmp_path}/peak.py:f trainer.select_by=val/reward trainer.val_check_interval=1"
    on_ranks(1, train, files, tmp_path / "run", "data.validation={files}/sft.jsonl " + best)
    with (tmp_path / "run/metrics.jsonl").open("a") as file:
        lengths = [value for _, value in logged(tmp_path / "run", "replies/length")]
        file.write('{"a live run": "may end in half a line')
    run = RunSummary(RunFolder(tmp_path / "run"))
    assert {number: figure[0] for number, figure in run.figures["val/reward"].items()} == {0: 0, 1: 5, 2: 3}
    assert [figure[0] for figure in run.figures["replies/length"].values()] == pytest.approx(lengths)
    assert (len(run.answers), len(run.pairs[2]), sum(run.histograms[2])) == (7, 7, 28)
    assert "What follows 6?" in (tmp_path / "run/report.html").read_text()


def test_a_file_that_is_not_a_report_is_not_replaced(tmp_path):
    run = write_run(tmp_path / "run")
    main(["report", str(run)])
    main(["report", str(run)])
    with pytest.raises(SystemExit, match="exists"):
        main(["report", str(run), f"output={run}/config.yaml"])
    with pytest.raises(SystemExit, match="not a run's folder"):
        main(["report", str(tmp_path)])


@pytest.fixture
def page():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on PATH")
    quiet = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=quiet).new_page(offline=True)


def test_the_page_works_offline_and_shows_markup_as_text(tmp_path, page):
    runs = write_run(tmp_path / "a/run"), write_run(tmp_path / "b/run", rewards=(6, 12, 27), lengths=(10, 10, 20))
    main(["report", *map(str, runs), f"output={tmp_path}/both.html", f"csv={tmp_path}/both.csv"])
    problems, requests = [], []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: requests.append(request.url))
    page.goto((tmp_path / "both.html").as_uri())

    reward = page.locator("#charts .card", has_text="Held out: reward")
    expect(reward.locator("circle")).to_have_count(6)
    expect(page.locator("#findings")).to_contain_text("b/run: Replies grow")
    expect(page.locator("#differences b").first).to_contain_text("0.3 [")
    page.get_by_role("checkbox", name="b/run").uncheck()
    expect(reward.locator("circle")).to_have_count(3)
    expect(page.locator("#findings")).to_contain_text("None of the known failures")

    page.select_option("#run", label="b/run")
    page.select_option("#prompt", label="Question 4")
    expect(page.locator("#answers .text").last).to_have_text(f"Model 2 to 4: {HOSTILE}")
    expect(page.locator("#pair")).to_contain_text("rating 1.25")
    page.select_option("#iteration", "2")
    page.select_option("#kind", "reply")
    page.click("#next")
    expect(page.locator("#position")).to_have_text("2 of 29")
    page.fill("#search", "good 2.17")
    expect(page.locator("#next")).to_be_disabled()
    expect(page.locator("#pair .card > .text")).to_have_text(["Question 17", "Good 2.17", HOSTILE])
    page.get_by_text("Judgment 1").click()
    expect(page.get_by_text("Well put.")).to_be_visible()

    with page.expect_download() as download:
        page.click("#csv")
    assert download.value.path().read_text() == (tmp_path / "both.csv").read_text()
    assert (page.title(), page.locator("img").count()) == ("a/run, b/run · nemo_rlhf", 0)
    assert (problems, requests) == ([], [(tmp_path / "both.html").as_uri()])
    rows = csv.DictReader((tmp_path / "both.csv").read_text().splitlines())
    gains = [float(row["value"]) for row in rows if row["minus_run"] and row["metric"] == "val/reward"]
    assert gains == pytest.approx([0, 0, 0.3])


def test_page_shows_judge_checks_and_clears_no_doubtful_judge(tmp_path, page):
    failed = write_run(tmp_path / "failed", checks=(build_check(True), PASSED, FAILED))
    unchecked = write_run(tmp_path / "unchecked", checks=({}, {}, {}))
    main(["report", str(failed), str(unchecked), f"output={tmp_path}/both.html"])
    page.goto((tmp_path / "both.html").as_uri())
    expect(page.locator("#findings b")).to_have_text(
        ["failed: The judge failed its check.", "unchecked: The judge was not checked."]
    )
    assert "None of the known failures" not in (tmp_path / "both.html").read_text()
    rows = page.locator("#judge-checks tbody tr")
    expect(rows.first.locator("td")).to_have_text(["0", "judge", "passed", "not measured", "0.25"])
    expect(rows.last.locator("td")).to_have_text(["2", "judge", "failed", "50% [45%, 55%]", "0.25"])


def test_an_online_runs_page_has_curves_and_rollouts(files, tmp_path, page):
    settings = "algorithm.beta=0.1 data.validation.easy={files}/sft.jsonl exp_manager.rollouts_interval=2"
    on_ranks(1, train, files, tmp_path, settings, "grpo")
    problems = []
    page.on("pageerror", lambda error: problems.append(error))
    page.goto((tmp_path / "report.html").as_uri())
    for title, points in [("KL from", 3), ("tied groups", 3), ("rewards/capitals/success", 3), ("val/easy/reward", 2)]:
        line = page.locator("#curves .card", has_text=title).first.locator("polyline")
        assert len(line.get_attribute("points").split()) == points
    page.select_option("#step", "2")
    first = tiny.read_rows(tmp_path / "rollouts/step_2.jsonl")[0]
    expect(page.locator("#rollouts .grid .card")).to_have_count(8)  # the epoch's last batch has one prompt
    expect(page.locator("#rollouts .grid .note").first).to_have_text(f"capitals {first['reward']:g}")
    assert not problems


def test_other_rewards_are_not_measured_on_the_judges_scale(tmp_path):
    with (write_run(tmp_path, scores=(7, 8, 9)) / "config.yaml").open("a") as description:
        description.write("rewards: [org/reward-model]\n")
    assert diagnose(summary := RunSummary(RunFolder(tmp_path))) == [] and not summary.histograms
