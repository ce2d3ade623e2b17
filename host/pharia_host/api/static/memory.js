// What this tab remembers of each skill: its metadata, its input, its conversations and its runs.
import { parse } from "./json.js";

// The number is the format's version.
const KEY = "playground-1";

const skills = new Map(parse(sessionStorage.getItem(KEY) ?? "[]"));
// A reload ends the run that was under way.
for (const run of [...skills.values()].flatMap(({ runs }) => runs)) run.outcome ??= "Stopped";

export function memoryOf(skill) {
  if (!skills.has(skill)) skills.set(skill, { runs: [], count: 0 });
  return skills.get(skill);
}

/** Saves it for a reload. A tab has about 5 MB, so old runs give way first, and then the largest inputs. */
export function persist() {
  const attempt = (entries, runs) => {
    try {
      const kept = entries.map(([skill, memory]) => [skill, { ...memory, runs: runs ? memory.runs.slice(-runs) : [] }]);
      sessionStorage.setItem(KEY, JSON.stringify(kept));
      return true;
    } catch {
      return false;
    }
  };
  const entries = [...skills];
  if ([Infinity, 5, 1, 0].some((runs) => attempt(entries, runs))) return;
  const isSmall = (value) => JSON.stringify(value ?? "").length < 200_000;
  const shrunk = (memory) => ({
    ...memory,
    draft: Object.fromEntries(Object.entries(memory.draft ?? {}).filter(([, value]) => isSmall(value))),
    typedJson: isSmall(memory.typedJson) ? memory.typedJson : undefined,
  });
  attempt(entries.map(([skill, memory]) => [skill, shrunk(memory)]), 0);
}
