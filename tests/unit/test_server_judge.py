"""The judge on a server, against one on loopback that misbehaves."""

import json
import os
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import tiny
from ranks import on_ranks
from runs import assert_same_run, logged, train, use
from scripted import QUESTION, given

from nemo_rlhf.cli.config import load_config
from nemo_rlhf.cli.methods import METHODS
from nemo_rlhf.cli.rewards import RewardBuilder
from nemo_rlhf.errors import ServiceUnavailableError, UserError
from nemo_rlhf.rewards import server as client
from nemo_rlhf.rewards.judge import Judge
from nemo_rlhf.rewards.settings import PointwiseJudgeSettings

KEY = "sk-never-to-be-seen"


class Handler(BaseHTTPRequestHandler):
    """A reply that names a misbehaviour brings it on: for the first two attempts, or "always"."""

    def do_POST(self):
        body, state = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server
        asked = body["messages"][0]["content"]
        reply = asked.partition("<reply>\n")[2].partition("\n</reply>")[0]
        with state.lock:
            state.attempts[reply] += 1
            state.under_way += 1
            state.most = max(state.most, state.under_way)
        time.sleep(0.02)
        with state.lock:
            state.under_way -= 1
        trouble = reply.removeprefix("always ") if state.attempts[reply] <= 2 or "always" in reply else ""
        verdict = f"Winner: {'A' if asked.find('good') < asked.find('poor') else 'B'}. Score: {len(asked) % 6}."
        text = "I cannot say." if trouble == "prose" else "Score: 4." if reply else verdict
        answer = json.dumps({"choices": [{"message": {"content": text}, "finish_reason": "stop"}]})
        state.bodies.append(body)
        if override := state.override(body):
            self.answer(override[0], json.dumps(override[1]))
        elif self.path != "/v1/chat/completions" or body["model"] != "big":
            self.answer(404, "no such thing")
        elif self.headers["Authorization"] != state.authorization:
            self.answer(401, f"{self.headers['Authorization']} is not valid")
        elif trouble == "stall":
            time.sleep(0.6)
        else:
            self.answer(
                int(trouble) if trouble.isdigit() else 200, {"junk": "<html>", "empty": "{}"}.get(trouble, answer)
            )

    def answer(self, status, text):
        self.send_response(status)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(client, "FIRST_WAIT", 0.01)
    monkeypatch.setattr(ThreadingHTTPServer, "request_queue_size", 64)  # or a busy machine drops connections
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(lock=threading.Lock(), attempts=Counter(), under_way=0, most=0, authorization=None)
        vars(server).update(bodies=[], override=lambda body: None)
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def score(server, /, *replies, template_arguments=None, **changes):
    defaults = {"server": server.url, "model": "big", "timeout": 0.4, "retries": 2, "num_judgments": 1}
    settings = PointwiseJudgeSettings(**defaults | changes)
    judge = Judge(settings, client.Server("judge", settings, lambda function: function(), template_arguments))
    return judge([QUESTION] * len(replies), given(*replies), range(len(replies)))


TRANSIENT_FAILURES = ["429", "503", "stall", "junk", "empty"]


def test_transient_failures_are_retried_and_rejected_prompts_are_missing(server, caplog):
    scores = score(server, *TRANSIENT_FAILURES, "400", "prose")
    assert [result.value for result in scores] == [4] * 5 + [None] * 2
    assert [result.missing_because for result in scores[5:]] == ["no_answer_from_the_server", "no_readable_score"]
    assert [server.attempts[response] for response in (*TRANSIENT_FAILURES, "400", "prose")] == [3] * 5 + [1, 1]
    assert "rejected 1 of 7 prompts" in caplog.text


@pytest.mark.parametrize("failure", TRANSIENT_FAILURES)
def test_partial_outage_raises_instead_of_dropping_scores(server, failure):
    with pytest.raises(ServiceUnavailableError, match=r"unavailable after judge\.retries=2"):
        score(server, "fine", f"always {failure}", "also fine")
    assert server.attempts[f"always {failure}"] == 3


def test_outage_cancels_pending_requests_and_reports_server_message(server):
    server.override = lambda body: (429, {"error": {"message": "Rate limit reached for big"}})
    with pytest.raises(ServiceUnavailableError, match="Rate limit reached for big"):
        score(server, *map(str, range(1000, 1100)), concurrency=2)
    assert len(server.bodies) < 50


def test_exhausted_quota_is_reported_without_retries(server):
    server.override = lambda body: (429, {"error": {"message": "Check your plan.", "code": "insufficient_quota"}})
    with pytest.raises(ServiceUnavailableError, match=r"Check your plan.*insufficient_quota"):
        score(server, "fine")
    assert len(server.bodies) == 1


def test_rejection_of_most_prompts_stops(server):
    server.override = lambda body: (400, "context is 64 tokens") if "<reply>" in str(body) else None
    with pytest.raises(UserError, match=r"rejected 32 of 32 prompts.*context is 64 tokens"):
        score(server, *["fine"] * 32)


def test_waits_grow(server, monkeypatch):
    waits = []
    monkeypatch.setattr(client.Server, "_wait_before_attempt", waits.append)
    with pytest.raises(ServiceUnavailableError):
        score(server, "always 429", retries=4)
    assert len(waits) == 5 and waits == sorted(waits) and waits[4] >= 4 * waits[1] > 0


def reject_like_openai(body):
    if "max_tokens" in body:
        message = "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens'."
        return 400, {"error": {"message": message, "param": "max_tokens"}}
    for name in ("temperature", "top_p", "chat_template_kwargs"):
        if name in body:
            return 400, {"error": {"message": f"Unsupported value: '{name}'.", "param": name}}
    return None


def reject_like_gemini(body):
    if "seed" in body:
        return 400, [{"error": {"message": 'Invalid JSON payload received. Unknown name "seed": Cannot find field.'}}]
    return None


@pytest.mark.parametrize(
    ("reject", "expected_fields"),
    [
        (reject_like_openai, {"max_completion_tokens", "seed"}),
        (reject_like_gemini, {"max_tokens", "temperature", "top_p", "chat_template_kwargs"}),
    ],
)
def test_request_adapts_to_rejected_parameters(server, reject, expected_fields):
    server.override = reject
    scores = score(server, *"abcdef", max_new_tokens=77, template_arguments={"enable_thinking": False})
    assert [result.value for result in scores] == [4] * 6
    body = server.bodies[-1]
    assert body.keys() == {"model", "messages", *expected_fields}
    assert body.get("max_tokens", body.get("max_completion_tokens")) == 77


def test_explicit_parameters_are_never_dropped(server):
    server.override = reject_like_openai
    with pytest.raises(UserError, match=r"rejects judge\.temperature=0"):
        score(server, "fine", temperature=0)
    with pytest.raises(UserError, match=r"trivial prompt.*top_p"):
        score(server, "fine", extra_body={"top_p": 0.5})


def test_extra_body_and_template_arguments_reach_server(server, world):
    settings = f"""model.path=m data.train=t rewards=[judge] judge.server={server.url} judge.model=big
        judge.num_judgments=1 judge.extra_body.seed=null judge.extra_body.reasoning.effort=low
        model.chat_template_kwargs.enable_thinking=false"""
    config = load_config(METHODS["grpo"], settings.split())
    builder = RewardBuilder(config, [QUESTION], None, config.generation, config.trainer, None, world)
    assert builder.weighted(config.rewards)([QUESTION], given("fine"), [0])[0].value == 4
    [body] = server.bodies
    assert body["reasoning"] == {"effort": "low"} and "seed" not in body
    assert body["chat_template_kwargs"] == {"enable_thinking": False}


def build_completion(finish_reason="stop", **message):
    return 200, {"choices": [{"message": message, "finish_reason": finish_reason}]}


@pytest.mark.parametrize(
    "message",
    [
        {"content": None, "reasoning": "Clear. Score: 2"},
        {"content": "", "reasoning_content": "Clear. Score: 2"},
        {"content": "Score: 2", "reasoning": "Perhaps Score: 5"},
        {"content": [{"type": "thinking", "thinking": "Score: 5"}, {"type": "text", "text": "Score: 2"}]},
    ],
)
def test_judgment_is_read_from_content_or_reasoning(server, message):
    server.override = lambda body: build_completion(**message)
    assert score(server, "fine")[0].value == 2


def test_truncated_reasoning_has_no_score(server):
    truncated = build_completion("length", content=None, reasoning="Score: 5 seems high, so")
    server.override = lambda body: truncated if "lengthy" in str(body) else None
    assert [result.value for result in score(server, "fine", "lengthy", "fine")] == [4, None, 4]
    with pytest.raises(UserError, match=r"judge\.max_new_tokens=256 on reasoning in 2 of 3"):
        score(server, "lengthy", "lengthy", "fine")


def test_no_more_requests_than_allowed_are_under_way(server):
    assert len(score(server, *map("reply {}".format, range(24)), concurrency=3)) == 24 and 1 < server.most <= 3


def test_a_key_is_sent_only_if_it_is_named_and_is_never_shown(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    assert score(server, "fine")[0].value == 4
    with pytest.raises(UserError, match=r"refused: 401 Bearer \[key\] is not valid"):
        score(server, "fine", key_variable="OPENAI_API_KEY")
    with pytest.raises(UserError, match="holds no key"):
        score(server, "fine", key_variable="NO_SUCH_VARIABLE")


def test_a_wrong_name_or_a_server_that_is_down_stops_the_run(server):
    with pytest.raises(UserError, match="refused: 404"):
        score(server, "fine", model="small")
    with pytest.raises(UserError, match="is not an address"):
        score(server, "fine", server="http://127.0.0.1:1v1")
    server.shutdown()
    server.server_close()
    with pytest.raises(ServiceUnavailableError, match=r"is unavailable.*ConnectError"):
        score(server, "fine")


def train_with_a_key(world, files, folder, url):
    os.environ["JUDGE_KEY"] = KEY
    judge = f"judge.server={url} judge.model=big judge.key_variable=JUDGE_KEY judge.template={files}/judge.jinja"
    train(world, files, folder / "grpo", f"{judge} rewards=[judge] judge.min_accuracy=0 trainer.max_steps=2", "grpo")
    train(world, files, folder / "self", f"{judge} trainer.max_iterations=1")


def test_runs_learn_from_it_and_keep_no_trace_of_the_key(server, files, tmp_path):
    server.authorization = f"Bearer {KEY}"
    on_ranks(2, train_with_a_key, files, tmp_path, server.url)
    assert [share for _, share in logged(tmp_path / "grpo", "rewards/judge/missing")] == [0, 0]
    assert logged(tmp_path / "self", "pairs/count")[0][1] > 3
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]
    assert server.url not in (tmp_path / "grpo/model/README.md").read_text()


def test_run_pauses_during_outage_and_resumes_with_every_prompt(server, world, files, tmp_path, caplog):
    settings = f"judge.server={server.url} judge.model=big judge.retries=0 trainer.max_iterations=1"
    train(world, files, tmp_path / "expected", settings)
    request_count = len(server.bodies)
    server.bodies.clear()
    server.override = lambda body: (429, "Slow down, please.") if len(server.bodies) >= request_count else None
    train(world, files, tmp_path / "actual", settings)
    assert "Slow down, please." in caplog.text and not (tmp_path / "actual/model").exists()
    server.override = lambda body: None
    train(world, files, tmp_path / "actual", settings)
    assert_same_run(tmp_path / "expected", tmp_path / "actual")


def test_the_arena_can_ask_it(server, world, tmp_path):
    prompts = tiny.write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"Q{n}"} for n in range(3)])
    for name in ("good", "poor"):
        tiny.write_rows(tmp_path / f"{name}.jsonl", [{"prompt": f"Q{n}", "completion": name} for n in range(3)])
    players = f"arena.players=[{tmp_path}/poor.jsonl,{tmp_path}/good.jsonl]"
    use(
        world,
        "evaluate arena",
        f"data.path={prompts} {players} judge.server={server.url} judge.model=big output={tmp_path}/a.json",
    )
    assert [one["win_rate"] for one in json.loads((tmp_path / "a.json").read_text())["players"]] == [0, 1]
