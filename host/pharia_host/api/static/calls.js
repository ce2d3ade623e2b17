// One CSI call: a row of the timeline, which opens to what was asked and answered.
import { duration, element } from "./dom.js";
import { imageData, picture } from "./files.js";
import { pretty } from "./json.js";
import { quotesOf, showQuotes } from "./quotes.js";

export const nameOf = (call) => [call.function, call.subject].filter(Boolean).join(" ");
export const numberOf = (value) => Number(JSON.stringify(value));
const listed = (value) => (Array.isArray(value) ? value : []);

const part = (title, content, open = true) =>
  element("details", { className: "part", open }, element("summary", {}, title), content);
const block = (text) => element("pre", { className: "block", tabIndex: 0 }, text);
const card = (caption, ...content) => element("div", { className: "card" }, element("small", {}, caption), ...content);

function image(file, input) {
  const data = imageData(file, input);
  const caption = `${file.name} ${file.data}${data === undefined ? ", which is too large to show here" : ""}`;
  return element("div", {}, data && picture(file.name, data), element("small", {}, caption));
}

function message(turn, input) {
  // What stands for the items that were left out of a long list.
  if (typeof turn === "string") return card(turn);
  const calls = listed(turn.tool_calls).map((call) => `→ ${call.name}(${JSON.stringify(call.arguments ?? {})})`);
  return card(
    turn.role,
    turn.reasoning_content && element("div", { className: "text reasoning" }, turn.reasoning_content),
    listed(turn.images).map((file) => image(file, input)),
    turn.content && element("div", { className: "text" }, turn.content),
    ...calls.map((text) => element("div", { className: "tool" }, text)),
  );
}

function passage(hit) {
  if (typeof hit === "string") return card(hit);
  const caption = `${hit.document_path?.name}, score ${numberOf(hit.score).toFixed(3)}`;
  return card(caption, element("div", { className: "text" }, hit.content));
}

function attemptParts(attempts) {
  return attempts.flatMap(({ prompt, body, reply }, at) => {
    const suffix = attempts.length > 1 ? ` (${at + 1} of ${attempts.length})` : "";
    const [title, asked] = body === undefined ? ["Rendered prompt", prompt] : ["Sent to the model's server", pretty(body)];
    const isRepeated = at > 0 && body === undefined && prompt === attempts[at - 1].prompt;
    return [
      !isRepeated && part(title + suffix, block(asked), false),
      reply !== undefined && part(`Raw reply${suffix}`, block(reply)),
    ];
  });
}

function parts(call, input) {
  const { function: name, details: { request, result, attempts = [], omitted } } = call;
  if (omitted) return [element("p", {}, omitted)];
  const json = (title, value, open) => value !== undefined && part(title, block(pretty(value)), open);
  if (Array.isArray(request?.messages)) {
    const { message: reply, ...assessment } = result ?? {};
    const quotes = quotesOf(call, input);
    return [
      part("Messages", request.messages.map((turn) => message(turn, input))),
      json("Parameters", request.params, false),
      ...attemptParts(attempts),
      reply && part("Reply", message(reply), !attempts.length),
      quotes.length > 0 && part("Quotes", showQuotes(quotes)),
      (assessment.confidence || assessment.closed) && json("Confidence", assessment, false),
    ];
  }
  if (name === "search" && Array.isArray(result)) {
    const found = result.length ? result.map(passage) : element("p", {}, "Nothing was found.");
    return [part("Query", block(request.query)), part("Passages found", found), json("Request", request, false)];
  }
  if (name === "invoke_tool") {
    const answer = result && (result.message ?? listed(result.contents).join("\n\n"));
    return [json("Arguments", request.arguments ?? {}), result && part("Result", block(answer))];
  }
  return [json("Request", request ?? undefined), ...attemptParts(attempts), json("Result", result)];
}

function noteOf({ isOpen, error, finish_reason: reason, status, sure }) {
  if (isOpen || error) return isOpen ? "not finished" : "failed";
  if (reason === "length") return "cut off by max_tokens";
  return sure === undefined ? status : sure ? "sure" : "not sure";
}

/** The bar is placed by the timeline's CSS variable `--total`. `input` is the run's. */
export function showCall(call, input) {
  const [start, seconds] = [numberOf(call.start), numberOf(call.seconds)];
  const note = noteOf(call);
  const bar = element("span", { className: "bar", title: `Started at ${duration(start)}` });
  bar.style.setProperty("--start", start);
  bar.style.setProperty("--seconds", seconds);
  const summary = element(
    "summary",
    {},
    element("span", { className: "label" }, nameOf(call) + (note ? `: ${note}` : "")),
    element("span", { className: "tokens" }, call.usage && `${call.usage.prompt} tokens in, ${call.usage.completion} out`),
    element("span", { className: "time" }, duration(seconds)),
    element("span", { className: "track" }, bar),
  );
  const node = element("details", { className: call.error ? "call failed" : "call" }, summary);
  const error = call.error && element("pre", { className: "failed" }, call.error);
  const fill = () => node.append(element("div", { className: "inside" }, error, parts(call, input)));
  node.addEventListener("toggle", fill, { once: true });
  return node;
}
