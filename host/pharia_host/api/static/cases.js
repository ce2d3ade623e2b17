// Saves runs as cases for `pharia-host eval`: one line of JSON each, with `input` and `expected`.
// They are kept in the browser's database, since a tab's own storage holds only about 5 MB.
import { byId, counted, download, say } from "./dom.js";
import { isObject, parse, pretty } from "./json.js";
import { outputOf } from "./results.js";

const VERSION = 1;
let shownSkill;

/** Lets `change` work on a skill's lines in one transaction, so that tabs do not undo each other. Gives the lines. */
function linesOf(skill, change) {
  return new Promise((resolve, reject) => {
    const opening = indexedDB.open("playground", VERSION);
    opening.onupgradeneeded = () => opening.result.createObjectStore("cases");
    opening.onerror = () => reject(opening.error);
    opening.onsuccess = () => {
      const transaction = opening.result.transaction("cases", change ? "readwrite" : "readonly");
      const store = transaction.objectStore("cases");
      let lines;
      store.get(skill).onsuccess = ({ target }) => {
        lines = target.result ?? [];
        if (change) store.put((lines = change(lines)), skill);
      };
      transaction.oncomplete = () => resolve(lines);
      transaction.onabort = () => reject(transaction.error);
      opening.result.close();
    };
  });
}

export async function showCases(skill) {
  shownSkill = skill;
  const count = (await linesOf(skill)).length;
  if (skill !== shownSkill) return;
  const file = `${skill.split("/").pop()}.cases.jsonl`;
  byId("cases").hidden = !count;
  byId("case-file").textContent = file;
  byId("download-cases").textContent = `Download ${counted(count, "case")}`;
  byId("download-cases").onclick = async () => download(file, (await linesOf(skill)).map((line) => `${line}\n`).join(""));
  byId("forget-cases").onclick = async () => {
    if (!confirm(`Forget ${counted(count, "case")} of ${skill}? This cannot be undone.`)) return;
    await linesOf(skill, () => []);
    showCases(skill);
  };
}

function typedAnswer() {
  const typed = byId("expected").value;
  if (!typed.trim()) throw new Error("Type the right answer first.");
  let expected;
  try {
    expected = parse(typed);
  } catch (error) {
    throw new Error(`That is not valid JSON (${error.message}).`);
  }
  if (isObject(expected) && !Object.keys(expected).length) throw new Error("Give at least one field to score.");
  return expected;
}

/** The run's output is only a proposal, since a bad answer is the best reason to keep a case. */
export function saveCase(skill, run) {
  const isAnswered = run.outcome === "Done";
  byId("expected").value = isAnswered ? pretty(outputOf(run)) : "";
  byId("case-hint").textContent = isAnswered
    ? "Correct what the skill got wrong, and delete the fields that should not be scored."
    : "This run gave no answer. Type the right one as JSON, with the fields that should be scored.";
  say(byId("case-problem"), null);
  byId("keep-case").onclick = async () => {
    try {
      const start = `{"input": ${JSON.stringify(parse(run.body))}, "expected": `;
      const line = `${start}${JSON.stringify(typedAnswer())}}`;
      // An input has one right answer, so saving it again corrects its case.
      await linesOf(skill, (lines) => [...lines.filter((other) => !other.startsWith(start)), line]);
    } catch (error) {
      return say(byId("case-problem"), error.message);
    }
    byId("case").close();
    await showCases(skill);
    byId("download-cases").focus();
  };
  byId("case").showModal();
}
