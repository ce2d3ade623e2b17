// Lists the skills, shows the chosen one's form, and runs it.
import { byId, element } from "./dom.js";
import { buildForm, parseJson } from "./form.js";
import { Results } from "./results.js";

let shown = { skill: null, schema: null, form: null };
let running = null;

async function request(path, options = {}) {
  const token = byId("token").value.trim();
  const headers = { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401) throw new Error("This host needs a token. Enter yours at the top.");
  if (!response.ok) throw new Error(await response.text());
  return response;
}

const route = (skill, action) => `v1/skills/${skill.split("/").map(encodeURIComponent).join("/")}/${action}`;

function notify(message) {
  byId("notice").textContent = message ?? "";
  byId("notice").hidden = !message;
}

let refreshes = 0;

async function refresh() {
  const turn = ++refreshes;
  try {
    const skills = await (await request("v1/skills")).json();
    if (turn !== refreshes) return;
    const wanted = decodeURIComponent(location.hash.slice(1));
    const skill = skills.includes(wanted) ? wanted : skills[0];
    list(skills, skill);
    if (!skill) {
      byId("call").hidden = true;
      return notify("No skills yet. Make one in the served folder with: pharia-skill new NAME");
    }
    let problem = null;
    const metadata = await request(route(skill, "metadata")).then(
      (response) => response.json(),
      (error) => void (problem = error.message),
    );
    if (turn !== refreshes) return;
    notify(problem);
    // A broken edit leaves the form, and what was typed in it, for when it is mended.
    if (metadata || skill !== shown.skill) present(skill, metadata ?? {});
  } catch (error) {
    if (turn === refreshes) notify(error.message);
  }
}

function list(skills, chosen) {
  const links = () => [...byId("skills").querySelectorAll("a")];
  // Rebuilt only on a change, so that the keyboard's focus stays where it is.
  if (links().map((link) => link.textContent).join() !== skills.join()) {
    const item = (skill) => element("li", {}, element("a", { href: `#${encodeURI(skill)}` }, skill));
    byId("skills").replaceChildren(...skills.map(item));
  }
  for (const link of links()) link.ariaCurrent = link.textContent === chosen ? "page" : null;
}

function present(skill, { description, input_schema: schema }) {
  byId("call").hidden = false;
  byId("name").textContent = skill;
  byId("description").textContent = description ?? "";
  if (skill !== shown.skill) {
    running?.abort();
    byId("results").hidden = true;
    byId("as-json").checked = false;
    showForm(skill, schema);
  } else if (JSON.stringify(schema) !== JSON.stringify(shown.schema)) {
    showForm(skill, schema, attempt(shown.form.read));
  }
}

function attempt(read) {
  try {
    return read();
  } catch {
    return undefined;
  }
}

function showForm(skill, schema, value) {
  shown = { skill, schema, form: buildForm(schema, value) };
  byId("fields").replaceChildren(shown.form.node);
  showEditor();
}

function showEditor() {
  const asJson = byId("as-json").checked;
  byId("fields").hidden = asJson;
  byId("raw-field").hidden = !asJson;
  byId("call").noValidate = asJson;
}

function switchEditor() {
  const toggle = byId("as-json");
  try {
    if (toggle.checked) byId("raw").value = JSON.stringify(shown.form.read(), null, 2);
    else showForm(shown.skill, shown.schema, parseJson(byId("raw").value, "input"));
    notify(null);
  } catch (error) {
    toggle.checked = !toggle.checked;
    notify(error.message);
  }
  showEditor();
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const frames = (pending + chunk.value).split("\n\n");
    pending = frames.pop();
    for (const frame of frames) {
      const [, name, data] = frame.match(/^event: (\w+)\ndata: (.*)$/s);
      yield [name, JSON.parse(data)];
    }
  }
}

async function run() {
  if (running) return;
  const results = new Results();
  const { signal } = (running = new AbortController());
  byId("stop").disabled = false;
  try {
    const body = byId("as-json").checked ? byId("raw").value : JSON.stringify(shown.form.read());
    const response = await request(route(shown.skill, "debug"), { method: "POST", body, signal });
    for await (const [name, data] of events(response)) results.show(name, data);
  } catch (error) {
    if (!signal.aborted) results.fail(error.message);
  }
  results.finish(signal.aborted ? "Stopped" : undefined);
  running = null;
  if (document.activeElement === byId("stop")) byId("run").focus();
  byId("stop").disabled = true;
  refresh();
}

byId("call").onsubmit = (event) => {
  event.preventDefault();
  run();
};
byId("stop").onclick = () => running?.abort();
byId("as-json").onchange = switchEditor;
byId("token").value = sessionStorage.getItem("token") ?? "";
byId("token").onchange = () => {
  sessionStorage.setItem("token", byId("token").value);
  refresh();
};
addEventListener("keydown", (event) => {
  if (event.key === "Escape") running?.abort();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey) && !byId("call").hidden) {
    event.preventDefault();
    byId("call").requestSubmit();
  }
});
addEventListener("hashchange", refresh);
// Coming back from the editor picks up new skills and changed schemas.
addEventListener("focus", refresh);
refresh();
