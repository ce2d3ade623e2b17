// Highlights quotes in the texts that they were copied from. JSON has no offsets, so they are found again here.
import { findMarks } from "./api.js";
import { element } from "./dom.js";
import { filesOf, picture } from "./files.js";
import { isObject, parse } from "./json.js";
import { showValue } from "./values.js";

const CONTEXT = 240;
// How the host marks what it cut out of a long text or list.
const GAP = /\[… [\d,]+ (?:characters|items) left out\]/;
const PICTURED = /\.(pdf|png|jpe?g|webp|gif|tiff?|bmp)$/i;
const LOST = {
  cut: "Quoted from a part of a long text that the host leaves out of a call's details",
  unseen: "Not in the input. Only an admin is shown the other texts that a model reads, such as a file's pages",
  unasked: "In no text that a model was asked to quote from, and not in the input",
};

/** Every string in `value`, as { name, text }. */
export function stringsOf(value, name = "") {
  if (typeof value === "string") return [{ name: name.replace(/^\./, "") || "input", text: value }];
  if (Array.isArray(value)) return value.flatMap((item, at) => stringsOf(item, `${name}[${at}]`));
  return isObject(value) ? Object.entries(value).flatMap(([key, inner]) => stringsOf(inner, `${name}.${key}`)) : [];
}

/** What the reply to a chat `request` could copy from. A text of the input comes whole, and under its own name. */
function sourcesOf({ messages, params }, given) {
  const quotable = ({ role }) => role === undefined || role === "user" || role === "tool";
  const sources = Array.isArray(params.sources)
    ? params.sources.map((text, at) => ({ name: `source ${at}`, text }))
    : messages.filter(quotable).map((turn) => ({ name: `${turn.role} message`, text: turn.role ? (turn.content ?? "") : turn }));
  return sources.map((source) => {
    const [head, tail] = source.text.split(GAP);
    const isIt = ({ text }) => (tail ? text.startsWith(head) && text.endsWith(tail) : text === source.text);
    return given.find(isIt) ?? source;
  });
}

// The SDK's rule: the places where it stands as a word of its own or, failing that, all of them.
function placesOf(quote, sources) {
  const isSeamless = (text, at) => /^[\p{L}\p{N}]{2}$/u.test(text.substring(at - 1, at + 1));
  const places = [];
  for (const source of sources) {
    for (let start = source.text.indexOf(quote); start >= 0; start = source.text.indexOf(quote, start + quote.length)) {
      places.push({ source, start, end: start + quote.length });
    }
  }
  const words = places.filter(({ source: { text }, start, end }) => !isSeamless(text, start) && !isSeamless(text, end));
  return words.length ? words : places;
}

/** Gives each quote one of the `candidates(text)`. Words that are quoted again get the next one. */
function assign(quotes, candidates) {
  const found = new Map();
  return quotes.map((quote) => {
    if (!found.has(quote.text)) found.set(quote.text, { places: candidates(quote.text), taken: 0 });
    const words = found.get(quote.text);
    return { ...words.places[words.taken++ % words.places.length], ...quote };
  });
}

const inputTexts = new WeakMap();

/** The same objects each time, so that the quotes of several calls meet in one text. */
function textsOf(input) {
  if (typeof input !== "object" || input === null) return stringsOf(input);
  if (!inputTexts.has(input)) inputTexts.set(input, stringsOf(input));
  return inputTexts.get(input);
}

/** The quotes in a chat's reply, each with its `source`, `start` and `end`, or with why it is `lost`. */
export function quotesOf({ details: { request, result } = {} }, input) {
  let quotes;
  try {
    ({ quotes } = showValue(parse(result.message.content), request.params.response_format.schema));
  } catch {
    return []; // The reply has no schema, or was cut off.
  }
  const sources = sourcesOf(request, textsOf(input));
  return assign(quotes, (text) => placesOf(text, sources)).map((quote) => (quote.source ? quote : { ...quote, lost: LOST.cut }));
}

/** The quotes of an output, each where the call that wrote it found it, or else in the input. */
export function placeQuotes(quotes, calls, input) {
  const written = Map.groupBy(calls.flatMap((call) => quotesOf(call, input)), ({ text }) => text);
  const isCut = calls.some(({ details }) => details?.omitted || GAP.test(details?.result?.message?.content));
  const lost = !calls.length ? LOST.unseen : isCut ? LOST.cut : LOST.unasked;
  const candidates = (text) => {
    const copied = written.get(text) ?? [];
    const given = copied.some(({ source }) => source) ? [] : placesOf(text, textsOf(input));
    return given.length ? given : copied.length ? copied : [{ lost }];
  };
  return assign(quotes, candidates);
}

function highlighted(text, places) {
  const cuts = [...new Set([0, text.length, ...places.flatMap(({ start, end }) => [start, end])])].sort((a, b) => a - b);
  return cuts.slice(1).map((end, at) => {
    const [start, piece] = [cuts[at], text.slice(cuts[at], end)];
    const over = places.filter((place) => place.start <= start && end <= place.end);
    const title = over.map(({ path }) => path).join(", ");
    if (over.length) return element("mark", { className: over.at(-1).tint, title }, piece);
    if (piece.length <= 3 * CONTEXT) return piece;
    return `${start ? piece.slice(0, CONTEXT) : ""} […] ${end < text.length ? piece.slice(-CONTEXT) : ""}`;
  });
}

const legendOf = (places) => places.slice(0, 20).map(({ path, tint }) => element("span", { className: `chip ${tint}` }, path));

function markedPage({ name, page, picture: png, boxes }, places) {
  const marks = boxes.map(({ quote, left, top, right, bottom }) => {
    const mark = element("mark", { className: places[quote].tint, title: places[quote].path });
    mark.style.inset = [top, 1 - right, 1 - bottom, left].map((share) => `${100 * share}%`).join(" ");
    return mark;
  });
  const title = `Page ${page + 1} of ${name}`;
  const caption = element("figcaption", {}, title, legendOf([...new Set(boxes.map(({ quote }) => places[quote]))]));
  const sheet = png && element("div", { className: "sheet" }, picture(title, png, Infinity), marks);
  return element("figure", { className: "source" }, caption, sheet);
}

/** The pictures of the input's pages that the quotes are on. The node is filled once the host has found them. */
export function showPages(placed, input) {
  const node = element("div");
  const files = filesOf(input).filter(({ name, data }) => PICTURED.test(name) || data.startsWith("JVBERi0"));
  const places = placed.filter(({ source }) => !textsOf(input).includes(source));
  if (!files.length || !places.length) return node;
  const quotes = places.map(({ text, source, start, end }) => ({
    text,
    before: source?.text.slice(Math.max(0, start - CONTEXT), start).toWellFormed() ?? "",
    after: source?.text.slice(end, end + CONTEXT).toWellFormed() ?? "",
  }));
  findMarks(files, quotes).then(
    (pages) => node.append(...pages.map((page) => markedPage(page, places))),
    ({ message }) => node.append(element("p", { className: "source" }, `The pages cannot be shown. ${message}`)),
  );
  return node;
}

export function showQuotes(placed) {
  return [...Map.groupBy(placed, ({ source, lost }) => source ?? lost)].map(([source, places]) => {
    const isLost = typeof source === "string";
    const caption = element("figcaption", {}, isLost ? source : `Quoted from ${source.name}`, legendOf(places));
    const text = !isLost && element("blockquote", {}, highlighted(source.text, places));
    return element("figure", { className: "source" }, caption, text);
  });
}
