// Lists the skills, shows the chosen one, and runs it.
import { describeSkill, listSkills, runSkill } from "./api.js";
import { saveCase, showCases } from "./cases.js";
import { byId, element, say } from "./dom.js";
import { Editor, refuse } from "./editor.js";
import { KEPT_RUNS, previewOf, showHistory } from "./history.js";
import { filesRead } from "./inputs.js";
import { memoryOf, persist } from "./memory.js";
import { record, Results } from "./results.js";

const NO_SKILLS = "No skills yet. Make one in the served folder with: pharia-skill new NAME";
const NONE_FOR_TOKEN =
  "There is no skill in the namespaces that this token may use. The host's access.tokens names them, under `namespaces`.";

// The chosen skill: { skill, memory, loaded }, then its `editor`, its `results`, and `running` to abort a run.
let chosen = null;
let refreshes = 0;

function skillInAddress() {
  try {
    return decodeURIComponent(location.hash.slice(1));
  } catch {
    return location.hash.slice(1);
  }
}

/** Takes effect at once, so that nothing that follows can reach the previous skill. */
function choose() {
  const skill = skillInAddress();
  if (!skill || skill === chosen?.skill) return;
  chosen?.running?.abort();
  chosen?.editor?.save();
  const memory = memoryOf(skill);
  chosen = { skill, memory };
  byId("call").hidden = false;
  byId("name").textContent = skill;
  byId("description").textContent = memory.metadata?.description ?? "";
  byId("fields").replaceChildren(element("p", { className: "waiting" }, "Loading…"));
  byId("fields").hidden = byId("as-json").checked = false;
  byId("raw-field").hidden = byId("results").hidden = true;
  refuse();
  say(byId("notice"), null);
  if (memory.metadata) chosen.editor = new Editor(memory);
  if (memory.runs.length) showRun(memory.runs.at(-1));
  showCases(skill);
  markChosen();
  enableButtons();
  chosen.loaded = load(chosen);
}

/** A skill that is broken or gone keeps its form, for when it is mended. */
async function load(view) {
  const turn = (view.loads = (view.loads ?? 0) + 1);
  const [metadata, error] = await describeSkill(view.skill).then((found) => [found], (failure) => [null, failure]);
  if (view !== chosen || turn !== view.loads) return;
  say(byId("notice"), error?.message);
  view.editor ??= new Editor(view.memory);
  enableButtons();
  // A new form would cut a conversation off from its reply. The run's end loads again.
  if (!metadata || view.running) return;
  byId("description").textContent = metadata.description ?? "";
  view.editor.update(metadata);
}

async function refresh() {
  const turn = ++refreshes;
  if (chosen?.editor) load(chosen);
  try {
    const skills = await listSkills();
    if (turn !== refreshes) return;
    list(skills);
    if (chosen) return;
    if (!skills.length) throw new Error(byId("token").value.trim() ? NONE_FOR_TOKEN : NO_SKILLS);
    history.replaceState(null, "", `#${encodeURI(skills[0])}`);
    choose();
  } catch (error) {
    if (turn === refreshes) say(byId("notice"), error.message);
  }
}

const links = () => [...byId("skills").querySelectorAll("a")];

function list(skills) {
  // Rebuilt only on a change, so that the keyboard's focus stays where it is.
  if (links().map((link) => link.textContent).join() === skills.join()) return;
  const item = (skill) => element("li", {}, element("a", { href: `#${encodeURI(skill)}` }, skill));
  byId("skills").replaceChildren(...skills.map(item));
  markChosen();
}

function markChosen() {
  for (const link of links()) link.ariaCurrent = link.textContent === chosen?.skill ? "page" : null;
  byId("skills").querySelector("[aria-current]")?.scrollIntoView({ block: "nearest", inline: "nearest" });
}

function enableButtons() {
  const { editor, running } = chosen;
  byId("stop").disabled = !running;
  byId("as-json").disabled = byId("reuse").disabled = !editor || Boolean(running && editor.conversation);
}

function showRun(run) {
  chosen.results = new Results(run);
  showHistory(chosen.memory.runs, run, openRun);
}

function openRun(run) {
  showRun(run);
  byId("results").scrollIntoView();
}

async function submit() {
  choose();
  const view = chosen;
  await Promise.all([view.editor || view.loaded, filesRead()]);
  const body = view === chosen && !view.running ? view.editor.body() : undefined;
  if (body === undefined) return;
  view.running = new AbortController();
  enableButtons();
  await execute(view, body);
  view.running = null;
  if (view !== chosen) return;
  if (document.activeElement === byId("stop")) byId("run").focus();
  enableButtons();
  refresh();
}

async function execute(view, body) {
  const { skill, memory, running: { signal } } = view;
  const schema = memory.metadata?.output_schema;
  const run = { number: ++memory.count, body, preview: previewOf(body), schema, events: [], seconds: 0 };
  memory.runs = [...memory.runs, run].slice(-KEPT_RUNS);
  const started = performance.now();
  const isShown = () => view === chosen && view.results.run === run;
  const follow = view.editor.conversation?.follow(run);
  const add = (name, data) => {
    record(run, name, data);
    if (isShown()) view.results.show(name, data);
    follow?.();
  };
  showRun(run);
  follow?.();
  // On a narrow page the results lie below the form. A conversation shows its reply itself.
  if (follow) byId("side").scrollTo(0, 0);
  else byId("results").scrollIntoView();
  try {
    for await (const [name, data] of runSkill(skill, body, signal)) add(name, data);
  } catch (error) {
    if (!signal.aborted) add("error", { message: error.message });
  }
  run.outcome = signal.aborted ? "Stopped" : run.events.some(([name]) => name === "error") ? "Failed" : "Done";
  run.seconds = Math.round(performance.now() - started) / 1000;
  follow?.();
  if (view !== chosen) return;
  view.results.showStatus();
  showHistory(memory.runs, view.results.run, openRun);
  if (run.outcome === "Failed" && isShown()) byId("failure").scrollIntoView({ block: "nearest" });
}

function leave() {
  chosen?.editor?.save();
  persist();
}

byId("call").onsubmit = (event) => {
  event.preventDefault();
  submit();
};
byId("call").oninput = ({ target }) => target.ariaInvalid && refuse();
byId("stop").onclick = () => chosen.running?.abort();
byId("as-json").onchange = () => filesRead().then(() => chosen.editor?.toggle());
byId("reuse").onclick = () => {
  chosen.editor.restore(chosen.results.run.body);
  byId("call").scrollIntoView();
};
byId("save-case").onclick = () => saveCase(chosen.skill, chosen.results.run);
byId("token").value = sessionStorage.getItem("token") ?? "";
byId("token").onchange = () => {
  sessionStorage.setItem("token", byId("token").value);
  refresh();
};
addEventListener("keydown", (event) => {
  if (byId("case").open) return;
  if (event.key === "Escape") chosen?.running?.abort();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey) && chosen) {
    event.preventDefault();
    submit();
  }
});
addEventListener("hashchange", choose);
// Coming back from the editor picks up new skills and changed schemas.
addEventListener("focus", refresh);
addEventListener("pagehide", leave);
// A phone may discard a tab in the background with no further event.
document.addEventListener("visibilitychange", () => document.hidden && leave());
choose();
refresh();
