// Shows one run. A run is { number, body, preview, schema, events, seconds }, with an `outcome` once it has ended.
import { numberOf, showCall } from "./calls.js";
import { byId, duration, element } from "./dom.js";
import { parse, same } from "./json.js";
import { placeQuotes, showPages, showQuotes } from "./quotes.js";
import { showValue } from "./values.js";

const isCall = (name) => name === "csi" || name === "progress";

/** In the order that they were made, which for concurrent ones is not the order in which they end. */
export const callsOf = ({ events }) =>
  events.filter(([name]) => isCall(name)).map(([, call]) => call).sort((a, b) => numberOf(a.start) - numberOf(b.start));

/** A function's `output`, or a stream's `texts` and its last `payload`. */
export function answerOf({ events }) {
  const texts = [];
  let payload;
  for (const [name, data] of events) {
    if (name === "result") return data;
    if (name !== "message") continue;
    if (data.type === "begin") texts.push("");
    if (data.type === "append") texts[texts.length - 1] += data.text;
    payload = data.payload ?? payload;
  }
  return { texts: texts.filter(Boolean), payload };
}

/** A run's output, as `pharia-host eval` sees it. */
export function outputOf(run) {
  const { output, texts, payload } = answerOf(run);
  return texts ? { text: texts.join("\n\n") || undefined, payload } : output;
}

/** Adds an event to a run. Pieces of one text are joined, and only the latest report of a call is kept. */
export function record({ events }, name, data) {
  if (isCall(name)) {
    data.isOpen = name === "progress";
    const earlier = events.findLastIndex(([, call]) => call.isOpen && same(call.start, data.start));
    if (earlier >= 0) events.splice(earlier, 1);
  }
  const [lastName, last] = events.at(-1) ?? [];
  if (name === lastName && "text" in data && "text" in last) last.text += data.text;
  else events.push([name, { ...data }]);
}

export class Results {
  #open = null;
  #total = 0;
  #unanswered = new Map();
  #rows = new Map();
  #input;

  constructor(run) {
    this.run = run;
    this.#input = parse(run.body);
    for (const id of ["output", "sources", "error", "traceback", "printed", "timeline"]) byId(id).replaceChildren();
    for (const id of ["failure", "prints", "calls"]) byId(id).hidden = true;
    byId("results").hidden = false;
    byId("output-title").textContent = `Run ${run.number}`;
    for (const [name, data] of run.events) this.show(name, data);
    this.showStatus();
  }

  show(name, data) {
    if (name === "result") this.#value(data.output);
    else if (name === "reasoning") this.#write("text reasoning", data.text);
    else if (name === "message") this.#message(data);
    else if (name === "tool") this.#tool(data);
    else if (isCall(name)) this.#call(data);
    else if (name === "error") {
      byId("failure").hidden = false;
      byId("error").textContent = data.message;
      byId("traceback").textContent = data.traceback ?? "";
    } else if (name === "print") {
      byId("prints").hidden = false;
      byId("printed").append(data.text);
    }
  }

  showStatus() {
    const { outcome, seconds } = this.run;
    byId("status").textContent = outcome ? `${outcome} after ${duration(seconds)}` : "Running…";
    byId("status").className = outcome?.toLowerCase() ?? "";
    byId("save-case").disabled = !outcome;
  }

  #add(node) {
    this.#open = null;
    byId("output").append(node);
    return node;
  }

  #write(className, text) {
    if (this.#open?.className !== className) this.#open = this.#add(element("div", { className }));
    this.#open.append(text);
  }

  #value(value) {
    const { node, quotes } = showValue(value, this.run.schema);
    this.#add(node);
    if (!quotes.length) return;
    const placed = placeQuotes(quotes, callsOf(this.run), this.#input);
    byId("sources").append(showPages(placed, this.#input), ...showQuotes(placed));
  }

  #message({ type, text, payload }) {
    if (type === "append") this.#write("text", text);
    else if (payload != null) this.#value(payload);
    else this.#open = null;
  }

  #tool({ type, name, message }) {
    if (type === "end") this.#add(element("div", { className: "tool" }, `← ${name} answered`));
    if (type === "error") this.#add(element("div", { className: "tool failed" }, `← ${name} failed: ${message}`));
  }

  #call(call) {
    // A function that runs inside the skill shows its result only in the next request to the model.
    for (const { tool_call_id: id, content } of [call.details?.request?.messages ?? []].flat().reverse()) {
      this.#unanswered.get(id)?.after(element("div", { className: "tool answer" }, `← ${content}`));
      this.#unanswered.delete(id);
    }
    for (const { id, name, arguments: given } of call.tool_calls ?? []) {
      this.#unanswered.set(id, this.#add(element("div", { className: "tool" }, `→ ${name}(${given})`)));
    }
    this.#total = Math.max(this.#total, numberOf(call.start) + numberOf(call.seconds));
    byId("timeline").style.setProperty("--total", this.#total);
    const [start, row] = [numberOf(call.start), showCall(call, this.#input)];
    const earlier = this.#rows.get(start);
    this.#rows.set(start, Object.assign(row, { start, open: earlier?.open }));
    if (earlier) return earlier.replaceWith(row);
    let next = null;
    for (let last = byId("timeline").lastChild; last?.start > start; last = last.previousSibling) next = last;
    byId("timeline").insertBefore(row, next);
    byId("calls").hidden = false;
  }
}
