// The host's routes.
import { byId } from "./dom.js";
import { parse } from "./json.js";

const DOWN = `The host at ${location.host} does not answer. Is pharia-host running?`;

async function request(path, options = {}) {
  const token = byId("token").value.trim();
  if (/[^ -~]/.test(token)) throw new Error("The token holds a character that a header cannot carry.");
  const headers = { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) };
  const response = await fetch(path, { ...options, headers }).catch(() => Promise.reject(new Error(DOWN)));
  if (response.status === 401 && !token) throw new Error("This host needs a token. Enter yours at the top.");
  if (!response.ok) throw new Error((await response.text()) || `The host answered ${response.status}.`);
  return response;
}

function route(skill, action) {
  if (!/^[^/.][^/]*\/[^/.][^/]*$/.test(skill)) throw new Error(`There is no skill '${skill}'. Choose one from the list.`);
  return `v1/skills/${skill.split("/").map(encodeURIComponent).join("/")}/${action}`;
}

export const listSkills = async () => (await request("v1/skills")).json();

export const describeSkill = async (skill) => parse(await (await request(route(skill, "metadata"))).text());

/** The pages of `files` that show `quotes`, as { name, page, picture, boxes }. */
export const findMarks = async (files, quotes) =>
  (await request("v1/marks", { method: "POST", body: JSON.stringify({ files, quotes }) })).json();

/** The events of one run, as [name, data]. */
export async function* runSkill(skill, body, signal) {
  const response = await request(route(skill, "debug?details=true"), { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const brokeOff = () => Promise.reject(new Error("The connection to the host broke off before the run had ended."));
  let line = "";
  let name;
  for (let chunk; !(chunk = await reader.read().catch(brokeOff)).done; ) {
    const [first, ...rest] = chunk.value.split("\n");
    line += first;
    for (const next of rest) {
      if (line.startsWith("event: ")) name = line.slice(7);
      if (line.startsWith("data: ")) yield [name, parse(line.slice(6))];
      line = next;
    }
  }
}
