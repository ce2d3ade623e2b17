// A form made from a JSON Schema. A control is { node, read }, and reads undefined when left out.
import { element } from "./dom.js";

const MAX_DEPTH = 5;

export function buildForm(schema, value) {
  return control(schema ?? {}, { root: schema ?? {}, name: "input", required: true, depth: 0, value });
}

function control(given, place) {
  const schema = resolve(given, place.root);
  const value = place.value ?? schema.default ?? (place.required ? schema.examples?.[0] : undefined);
  const here = { ...place, value };
  const options = schema.enum ?? ("const" in schema ? [schema.const] : null);
  if (options) return choice(schema, here, options);
  if (schema.type === "boolean") return choice(schema, here, [false, true]);
  if (schema.type === "string") return text(schema, here);
  if (schema.type === "integer" || schema.type === "number") return number(schema, here);
  // An optional object stays JSON, so that it can be left out and a recursive model ends.
  if (place.depth < MAX_DEPTH && place.required && !schema.nullable) {
    if (schema.properties) return object(schema, here);
  }
  if (place.depth < MAX_DEPTH && schema.items && !schema.prefixItems) return array(schema, here);
  return json(schema, here);
}

function resolve(schema, root) {
  const { $ref, anyOf, ...rest } = schema;
  if ($ref) return { ...root.$defs?.[$ref.split("/").pop()], ...rest };
  const kinds = anyOf?.filter((option) => option.type !== "null");
  return kinds?.length === 1 ? { ...resolve(kinds[0], root), ...rest, nullable: true } : schema;
}

function labelled(schema, { name, required }, input, parse) {
  const caption = element("span", {}, name, required ? null : element("small", {}, " optional"));
  const hint = schema.description ? element("small", {}, schema.description) : null;
  const empty = () => (!required ? undefined : schema.nullable ? null : parse(""));
  return {
    node: element("label", { className: "field" }, caption, input, hint),
    read: () => (input.value === "" ? empty() : parse(input.value)),
  };
}

function text(schema, place) {
  const input = element("textarea", { rows: 1, value: place.value ?? "", placeholder: schema.format ?? "" });
  return labelled(schema, place, input, (typed) => typed);
}

function number(schema, place) {
  const input = element("input", {
    type: "number",
    step: schema.type === "integer" ? "1" : "any",
    min: schema.minimum ?? "",
    max: schema.maximum ?? "",
    required: place.required && !schema.nullable,
    value: place.value ?? "",
  });
  return labelled(schema, place, input, Number);
}

function choice(schema, place, options) {
  const select = element("select");
  if (!place.required || schema.nullable) select.append(element("option", { value: "" }));
  options.forEach((option, index) => {
    const shown = typeof option === "string" ? option : JSON.stringify(option);
    select.append(element("option", { value: index, selected: option === place.value }, shown));
  });
  return labelled(schema, place, select, (index) => options[index]);
}

function json(schema, place) {
  const value = place.value ?? (place.required && !schema.nullable ? {} : undefined);
  const typed = JSON.stringify(value, null, 2) ?? "";
  const input = element("textarea", { className: "json", value: typed, placeholder: "JSON", spellcheck: false });
  return labelled(schema, place, input, (typed) => parseJson(typed, place.name));
}

export function parseJson(typed, name) {
  try {
    return JSON.parse(typed);
  } catch (error) {
    throw new Error(`'${name}' is not valid JSON: ${error.message}`);
  }
}

function group(place, ...children) {
  if (place.depth === 0) return element("div", {}, ...children);
  return element("fieldset", {}, element("legend", {}, place.name), ...children);
}

function object(schema, place) {
  const fields = Object.entries(schema.properties).map(([name, property]) => {
    const required = schema.required?.includes(name) ?? false;
    const inner = { root: place.root, name, required, depth: place.depth + 1, value: place.value?.[name] };
    return [name, control(property, inner)];
  });
  return {
    node: group(place, ...fields.map(([, field]) => field.node)),
    read: () => Object.fromEntries(fields.map(([name, field]) => [name, field.read()])),
  };
}

function array(schema, place) {
  const items = new Set();
  const more = element("button", { type: "button" }, `Add to ${place.name}`);
  const node = group(place, more);
  const add = (value) => {
    const inner = { root: place.root, name: `${place.name} item`, required: true, depth: place.depth + 1, value };
    const item = control(schema.items, inner);
    const remove = element("button", { type: "button" }, "Remove");
    const row = element("div", { className: "item" }, item.node, remove);
    remove.onclick = () => {
      items.delete(item);
      row.remove();
      more.focus();
    };
    items.add(item);
    more.before(row);
    return row;
  };
  more.onclick = () => add().querySelector("input, select, textarea, button").focus();
  (Array.isArray(place.value) ? place.value : place.required ? [undefined] : []).forEach((value) => add(value));
  return { node, read: () => (items.size || place.required ? [...items].map((item) => item.read()) : undefined) };
}
