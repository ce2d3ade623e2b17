// The inputs for single values. Each is { node, input, read }, and `read` tells `refuse` why it has no value.
import { element } from "./dom.js";
import { describeFile, picture } from "./files.js";
import { exactNumber, parse, pretty, same } from "./json.js";
import { optionsOf, unfinished, unfinishedKind, withoutMarkers } from "./schema.js";

const SHAPES = {
  date: "2030-01-31",
  "date-time": "2030-01-31T09:30:00",
  time: "09:30:00",
  duration: "PT1H30M",
  email: "name@example.org",
  uri: "https://example.org",
};

const typedOr = (value, show) => (unfinishedKind(value) && typeof value.typed === "string" ? value.typed : show(value));

function text(schema, value) {
  const input = schema.format === "password" ? element("input", { type: "password" }) : element("textarea", { rows: 1 });
  input.placeholder = SHAPES[schema.format] ?? "";
  input.value = value;
  // A browser changes CRLF to LF, so a text that was not edited is sent as it came.
  const shown = input.value;
  return { node: input, input, read: () => (input.value === shown ? value : input.value) };
}

// Not type="number", which rounds what a double cannot hold, and hides what it cannot read.
function number(schema, value) {
  const input = element("input", { autocomplete: "off", value: typedOr(value, JSON.stringify) });
  const isWhole = schema.kind === "integer";
  const read = (refuse) => {
    const tidy = input.value.trim().replace(/^\+(?=[\d.])/, "").replace(/^(-?)0+(?=\d)/, "$1").replace(/^-?(?=\.)/, "$&0");
    if ((isWhole ? /^-?\d+$/ : /^-?\d+(\.\d+)?(e[-+]?\d+)?$/i).test(tidy)) return exactNumber(tidy);
    refuse(input, isWhole ? "needs a whole number, such as 1250" : "needs a number, such as 1250.5");
    return unfinished(schema.kind, input.value);
  };
  return { node: input, input, read };
}

function choice(schema, value) {
  const options = optionsOf(schema);
  const isPlain = options.every((option) => typeof option === "string" && option);
  const shown = isPlain ? options : options.map((option) => JSON.stringify(option));
  const input = element("select", {}, shown.map((label) => element("option", {}, label)));
  input.selectedIndex = options.findIndex((option) => same(option, value));
  return { node: input, input, read: () => options[input.selectedIndex] };
}

function json(_, value) {
  const input = element("textarea", { className: "code", rows: 1, placeholder: "JSON", spellcheck: false });
  input.value = typedOr(value, () => pretty(value, withoutMarkers));
  const read = (refuse) => {
    try {
      return parse(input.value);
    } catch (error) {
      refuse(input, `is not valid JSON (${error.message})`);
      return unfinished("json", input.value);
    }
  };
  return { node: input, input, read };
}

let reading = Promise.resolve();

/** Settles when every file that was picked has been read. */
export const filesRead = () => reading;

function file(_, value) {
  const input = element("input", { type: "file" });
  const shown = (otherwise) => (unfinishedKind(value) ? [otherwise] : [describeFile(value), picture(value.name, value.data)]);
  const caption = element("span", {}, shown("Choose a file, or drop one here"));
  input.onchange = () => {
    const [picked] = input.files;
    if (!picked) return;
    const reader = new FileReader();
    const done = new Promise((resolve) => (reader.onloadend = resolve)).then(() => {
      const url = reader.result;
      value = url ? { name: picked.name, data: url.split(";base64,")[1] ?? "" } : unfinished("file");
      caption.replaceChildren(...shown(`${picked.name} cannot be read. ${reader.error?.message ?? ""}`));
      // So that the same file can be picked again after an edit.
      input.value = "";
    });
    reading = reading.then(() => done);
    reader.readAsDataURL(picked);
  };
  const read = (refuse) => {
    if (unfinishedKind(value)) refuse(input, "needs a file");
    return value;
  };
  return { node: element("div", { className: "file" }, input, caption), input, read };
}

export const INPUTS = { text, integer: number, number, choice, json, file };
