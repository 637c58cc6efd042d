const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const COLORS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8c6d31", "#777777"];
const runs = data.runs.map((run, place) => ({ ...run, color: COLORS[place % COLORS.length], isShown: true }));
const percent = (share) => `${Number((100 * share).toFixed(1))}%`;

const CHARTS = {
  "val/reward": ["Held out: reward", brief],
  "val/score": ["Held out: the model's own score", brief],
  "val/judge_accuracy": ["Held out: the judge's accuracy", percent],
  "val/length": ["Held out: tokens in a reply", brief],
  "val/nll": ["Held out: loss on reference replies", brief],
  "val/loss": ["Held out: loss", brief],
  "val/accuracy": ["Held out: accuracy on pairs", percent],
  "train/loss": ["Mean training loss", brief],
  "replies/score": ["Training replies: score", brief],
  "replies/length": ["Training replies: tokens", brief],
  "pairs/count": ["Reply pairs", brief],
  "pairs/chosen_is_longer": ["Length bias: the chosen reply is the longer", percent],
  "judge_pairs/count": ["Judge pairs", brief],
  "meta_judge/first_slot": ["Position bias: the first judgment wins", percent],
  "meta_judge/longer": ["Length bias: the longer judgment wins", percent],
  "meta_judge/higher_score": ["Score bias: the higher score wins", percent],
};
const CURVES = {
  "rollouts/reward": "Reward",
  "rollouts/length": "Tokens in a reply",
  "rollouts/eos": "Share of replies that end by themselves",
  "rollouts/tied": "Share of tied groups",
  "rollouts/unscored": "Share of replies without a reward",
  "train/kl": "KL from the reference, a token",
  "train/entropy": "Entropy, a token",
  "train/clipped": "Share of clipped tokens",
  "train/capped": "Share of capped importance weights",
  "critic/loss": "The critic's loss",
};
const BREAKDOWNS = {
  "pairs/dropped/": "Dropped pairs, by cause",
  "replies/unscored/": "Replies without a score, by cause",
  "judge_pairs/dropped/": "Dropped judge pairs, by cause",
  "time/": "Seconds, by phase",
};

const hasSeedStage = runs.some((run) => run.settings.data.seed || run.figures["train/loss"]?.[0]); // calibration is one too
const label = (number) => (number > 0 ? String(number) : number === 0 && hasSeedStage ? "seed" : "start");
const numbered = (object = {}) => Object.entries(object).map(([key, value]) => [Number(key), value]).sort((a, b) => a[0] - b[0]);
const card = (title, ...content) => html("div", { class: "card" }, html("h4", {}, title), ...content);
const text = (content) => html("p", { class: "text" }, content);
const note = (content) => html("p", { class: "note" }, content);
const put = (id, nodes, otherwise = "") => $(id).replaceChildren(...(nodes.length ? nodes : [note(otherwise)]));
const offer = (id, options) => $(id).replaceChildren(...options.map(([value, name]) => html("option", { value }, name)));
const scored = (name, value) => (value == null ? "" : ` · ${name} ${Number(value.toFixed(2))}`);
const selectedRun = () => runs[$("run").value];

function table(headings, rows) {
  const row = (cells, tag) => html("tr", {}, cells.map((cell) => html(tag, {}, cell)));
  return html("table", {}, html("thead", {}, row(headings, "th")), html("tbody", {}, rows.map((cells) => row(cells, "td"))));
}

function showJudgeChecks(shownRuns) {
  const cards = shownRuns.filter((run) => run.judge_checks.length).map((run) => {
    const rows = run.judge_checks.map(({ judge, step, passed, accuracy, noise }) => [
      String(step),
      judge,
      passed ? "passed" : html("b", {}, "failed"),
      accuracy ? withInterval(accuracy, percent) : "not measured",
      noise == null ? "" : brief(noise),
    ]);
    return card(run.name, table(["Step", "Judge", "Result", "Accuracy", "Noise of a score"], rows));
  });
  $("judge-check-section").hidden = !cards.length;
  put("judge-checks", cards);
}

function showOverview() {
  const shown = runs.filter((run) => run.isShown);
  const findings = shown.flatMap((run) => {
    const prefix = runs.length > 1 ? `${run.name}: ` : "";
    if (run.conclusion) return [html("li", {}, prefix + run.conclusion)];
    return run.findings.map(({ title, text }) => html("li", { class: "finding" }, html("b", {}, `${prefix}${title}. `), text));
  });
  put("findings", findings, "No run is selected.");
  showJudgeChecks(shown);

  const seriesOf = (points) => shown.map((run) => ({ ...run, points: points(run) })).filter((one) => one.points.length);
  const charts = Object.entries(CHARTS).flatMap(([name, [title, show]]) => {
    const series = seriesOf((run) => numbered(run.figures[name]));
    return series.length ? [card(title, iterationChart(series, label, show))] : [];
  });
  const losses = seriesOf((run) => run.losses);
  put("charts", losses.length ? [...charts, card("Training loss, by step", stepChart(losses))] : charts, "No figures yet.");

  const names = [...new Set([...Object.keys(CURVES), ...shown.flatMap((run) => Object.keys(run.curves))])];
  const curves = names.flatMap((name) => {
    const series = seriesOf((run) => run.curves[name] ?? []);
    return series.length ? [card(CURVES[name] ?? name, stepChart(series))] : [];
  });
  $("online").hidden = !curves.length;
  put("curves", curves);
}

function showDifferences() {
  $("comparison").hidden = runs.length < 2;
  const tables = runs.slice(1).map((run) => {
    const own = data.differences.filter((one) => one.run === run.name);
    const numbers = [...new Set(own.map((one) => one.iteration))].sort((a, b) => a - b);
    const rows = Object.entries(CHARTS)
      .filter(([name]) => own.some((one) => one.metric === name))
      .map(([name, [title, show]]) => [
        title,
        ...numbers.map((number) => {
          const figure = own.find((one) => one.metric === name && one.iteration === number)?.figure;
          return figure ? html(figure[1] > 0 || figure[2] < 0 ? "b" : "span", {}, withInterval(figure, show)) : "";
        }),
      ]);
    const content = rows.length ? table(["Iteration", ...numbers.map(label)], rows) : note("They have no prompt in common.");
    return card(`${run.name} − ${runs[0].name}`, content);
  });
  put("differences", tables);
}

function showRun() {
  const run = selectedRun();
  const { judge, ...settings } = run.settings;
  const tallest = Math.max(1, ...Object.values(run.histograms).flat());
  const histograms = numbered(run.histograms).map(([number, counts]) =>
    card(`Iteration ${number}`, histogram(counts, judge.min_score, judge.max_score, tallest, run.color)),
  );
  put("histograms", histograms, "No replies have been scored by the judge alone.");

  const breakdowns = Object.entries(BREAKDOWNS).flatMap(([prefix, title]) => {
    const names = Object.keys(run.figures).filter((name) => name.startsWith(prefix));
    const numbers = numbered(Object.assign({}, ...names.map((name) => run.figures[name]))).map(([number]) => number);
    const rows = names.map((name) => [name.slice(prefix.length), ...numbers.map((n) => brief(run.figures[name][n]?.[0] ?? 0))]);
    return names.length ? [card(title, table(["Iteration", ...numbers.map(label)], rows))] : [];
  });
  put("breakdowns", breakdowns);

  const facts = [
    ["method", settings.method],
    ["model", [settings.model.path, settings.model_revision].filter(Boolean).join(" @ ")],
    ...(settings.branch?.run ? [["branched from", `${settings.branch.run}, iteration ${settings.branch.iteration}`]] : []),
    ...Object.entries(settings.versions).map(([name, version]) => [name, version ?? "unknown"]),
    ...Object.entries(settings.sha256).map(([name, hash]) => [`SHA-256 of ${name}`, hash]),
  ];
  const all = html("details", {}, html("summary", {}, "All settings"), text(JSON.stringify(run.settings, null, 2)));
  put("provenance", [card(`Started on ${settings.started}`, table([], facts), all)]);

  offer("prompt", run.answers.map(({ prompt }, place) => [place, prompt.slice(0, 120)]));
  offer("iteration", numbered(run.pairs).map(([number]) => [number, String(number)]));
  offer("step", numbered(run.rollouts).map(([step]) => [step, String(step)]));
  showAnswers();
  showRollouts();
  showPair(0);
}

function showRollouts() {
  const rows = selectedRun().rollouts[$("step").value] ?? [];
  const replyCard = ({ completion, reward, rewards }) =>
    card(
      reward == null ? "No reward" : `Reward ${brief(reward)}`,
      note(Object.entries(rewards).map(([name, value]) => `${name} ${value == null ? "missing" : brief(value)}`).join(" · ")),
      text(completion),
    );
  const groups = [...new Set(rows.map((row) => row.prompt))].flatMap((prompt) => [
    card("Prompt", text(prompt)),
    html("div", { class: "grid" }, rows.filter((row) => row.prompt === prompt).map(replyCard)),
  ]);
  $("rollout-browser").hidden = !rows.length;
  put("rollouts", groups);
}

function showAnswers() {
  const entry = selectedRun().answers[$("prompt").value];
  const answers = numbered(entry?.by_model).map(([number, { completion, score, reward }]) => {
    const model = number > 0 ? `After iteration ${number}` : label(number) === "seed" ? "After the seed stage" : "At the start";
    return card(model + scored("score", score) + scored("reward", reward), text(completion));
  });
  const cards = entry ? [card("Prompt", text(entry.prompt)), html("div", { class: "grid" }, answers)] : [];
  put("answers", cards, "No prompt was answered twice. With data.validation, every model answers the same ones.");
}

let pairPlace = 0;

function showPair(place) {
  const [run, number, query] = [selectedRun(), $("iteration").value, $("search").value.toLowerCase()];
  const held = run.pairs[number] ?? [];
  const textsOf = (pair) => [pair.prompt, pair.chosen, pair.rejected, ...[...pair.chosen_judgments, ...pair.rejected_judgments].map((one) => one.text)];
  const pairs = held.filter(
    (pair) => ["", pair.kind].includes($("kind").value) && textsOf(pair).some((one) => one.toLowerCase().includes(query)),
  );
  const total = ["pairs/count", "judge_pairs/count"].reduce((sum, name) => sum + (run.figures[name]?.[number]?.[0] ?? 0), 0);
  const sample = held.length < total ? ` (the page holds ${held.length} of the ${total} in pairs.jsonl)` : "";
  pairPlace = place;
  $("position").textContent = (pairs.length ? `${place + 1} of ${pairs.length}` : "0 of 0") + sample;
  $("previous").disabled = place === 0;
  $("next").disabled = place + 1 >= pairs.length;

  const pair = pairs[place];
  const side = (role, title) => {
    const judgments = pair.kind === "judge" ? [] : pair[`${role}_judgments`].filter((one) => one.text);
    return card(
      title + scored("score", pair[`${role}_score`]) + scored("rating", pair[`${role}_rating`]),
      text(pair[role]),
      judgments.map((one, n) => html("details", {}, html("summary", {}, `Judgment ${n + 1}${scored("score", one.score)}`), text(one.text))),
    );
  };
  const sides = pair && html("div", { class: "grid wide" }, side("chosen", "Chosen"), side("rejected", "Rejected"));
  put("pair", pair ? [card(pair.kind === "judge" ? "The judge's prompt" : "Prompt", text(pair.prompt)), sides] : [], "No pair.");
}

for (const run of runs) {
  const box = html("input", { type: "checkbox", checked: "", style: `accent-color: ${run.color}` });
  box.onchange = () => {
    run.isShown = box.checked;
    showOverview();
  };
  $("runs").append(html("label", {}, box, ` ${run.name} `, html("span", { class: "note" }, run.settings.method)));
}
offer("run", runs.map((run, place) => [place, run.name]));
$("run").onchange = showRun;
$("step").onchange = showRollouts;
$("prompt").onchange = showAnswers;
$("iteration").onchange = $("kind").onchange = $("search").oninput = () => showPair(0);
$("previous").onclick = () => showPair(pairPlace - 1);
$("next").onclick = () => showPair(pairPlace + 1);
$("csv").onclick = () =>
  html("a", { href: URL.createObjectURL(new Blob([data.csv], { type: "text/csv" })), download: "report.csv" }).click();
showOverview();
showDifferences();
showRun();
