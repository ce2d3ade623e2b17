// A form made from a JSON Schema. A control is { node, read }. `read(refuse)` gives exactly what is shown,
// and calls `refuse(input, message)` for each input that holds no value yet.
import { button, element } from "./dom.js";
import { INPUTS } from "./inputs.js";
import { member } from "./json.js";
import { blank, initial, mayBeEmpty, optionsOf, unfinished, unfinishedKind, valuesOf, variantFor, variants } from "./schema.js";

const NOTHING = { null: null, absent: undefined };
const LABELS = { absent: "leave out", json: "JSON", map: "dictionary" };
const BOUNDS = { minimum: "≥", exclusiveMinimum: ">", maximum: "≤", exclusiveMaximum: "<" };
let ids = 0;

/** The members in `except` are left to the caller. */
export function buildForm(schema, value, except = []) {
  const root = schema ?? {};
  const options = variants(root, root);
  const isModel = options.length === 1 && variantFor(value, options, root)?.kind === "object";
  return isModel ? object(options[0], value, { root }, except) : field(root, value, { root, name: "input" });
}

function labelOf(variant) {
  if (variant.label) return variant.label;
  if (variant.kind === "choice" && variant.type === "boolean") return "boolean";
  if (variant.kind === "choice" && optionsOf(variant).length === 1) return JSON.stringify(optionsOf(variant)[0]);
  if (variant.ref && variant.title && variant.kind !== "file") return variant.title;
  const bounds = Object.entries(BOUNDS).filter(([key]) => key in variant);
  const limits = bounds.map(([key, sign]) => ` ${sign} ${JSON.stringify(variant[key])}`).join(",");
  return (LABELS[variant.kind] ?? variant.format ?? variant.kind) + limits;
}

/** A caption, a menu of what the field may be, and the inputs for the variant that is chosen. */
function field(schema, value, { root, name, optional, remove }) {
  const options = variants(schema, root).sort((a, b) => (a.kind === "null") - (b.kind === "null"));
  if (optional) options.push({ kind: "absent" });
  else if (value === undefined) value = initial(schema, root);
  // A value that does not fit the type is kept, as JSON.
  if (!variantFor(value, options, root)) options.push({ kind: "json" });
  let chosen = variantFor(value, options, root) ?? options.at(-1);

  const id = `field-${++ids}`;
  const caption = element("label", { id: `${id}-name`, htmlFor: id }, name);
  const labels = options.map((one) => element("option", {}, labelOf(one)));
  const menu = element("select", { ariaLabel: `Type of ${name}` }, labels);
  const kind = options.length > 1 ? menu : element("span", {}, labelOf(chosen));
  kind.className = "kind";
  const hint = element("small", { id: `${id}-hint` });
  const slot = element("div");
  const heading = element("div", { className: "caption" }, caption, kind, remove);
  const node = element("div", { className: "field" }, heading, hint, slot);

  const build = (variant, given) => (INPUTS[variant.kind] ?? GROUPS[variant.kind])(variant, given, { root, name });
  const controls = new Map();
  const [first] = options;
  // The variant that `control` is for. It stays while an empty input stands for null.
  let typed, control;

  function mark() {
    const isNothing = chosen.kind in NOTHING;
    menu.selectedIndex = options.indexOf(chosen);
    slot.dataset.nothing = isNothing ? (chosen.kind === "null" ? "null" : "left out") : "";
    const description = chosen.kind === "file" ? undefined : chosen.description;
    hint.textContent = member(schema, "description") ?? description ?? "";
  }

  function show(given) {
    typed = chosen.kind in NOTHING ? first : chosen;
    if (chosen.kind in NOTHING) {
      // An empty input stays, and to type in it gives the field a value.
      control = first.kind in INPUTS ? build(first, first.kind === "text" ? "" : unfinished(first.kind)) : undefined;
    } else {
      control = controls.get(chosen) ?? build(chosen, given === undefined ? blank(chosen, root) : given);
      controls.set(chosen, control);
    }
    if (control?.input) Object.assign(control.input, { id }).setAttribute("aria-describedby", hint.id);
    else control?.node.setAttribute("aria-labelledby", caption.id);
    slot.replaceChildren(control?.node ?? button(`Fill in ${name}`, () => choose(first), { hidden: first.kind in NOTHING }));
    mark();
  }

  function choose(variant) {
    chosen = variant;
    show();
  }

  menu.onchange = () => choose(options[menu.selectedIndex]);
  slot.oninput = ({ target }) => {
    if (target !== control?.input) return;
    const none = options.find((option) => option.kind === "null");
    controls.set(typed, control);
    chosen = none && !mayBeEmpty(typed) && !target.value.trim() ? none : typed;
    mark();
  };
  show(value);

  const read = (refuse) => {
    if (chosen.kind in NOTHING) return NOTHING[chosen.kind];
    return control.read(control.input ? (input, problem) => refuse(input, `'${name}' ${problem}.`) : refuse);
  };
  return { node, read };
}

const group = (...children) => element("div", { className: "group", role: "group" }, ...children);

function object(schema, value, { root, name: inside }, except = []) {
  const unknown = { ...schema.additionalProperties };
  if (!schema.additionalProperties) unknown.description = "The skill's schema has no such field.";
  const names = [...new Set([...Object.keys(schema.properties), ...Object.keys(value)])];
  const fields = names.filter((name) => !except.includes(name)).map((name) => {
    const place = { root, name, optional: !schema.required?.includes(name) };
    return [name, field(member(schema.properties, name) ?? unknown, member(value, name), place)];
  });
  const nodes = fields.map(([, control]) => control.node);
  const entries = (refuse) => fields.map(([name, control]) => [name, control.read(refuse)]);
  return {
    node: inside === undefined ? element("div", {}, nodes) : group(...nodes),
    read: (refuse) => Object.fromEntries(entries(refuse).filter(([, inner]) => inner !== undefined)),
  };
}

function tuple(schema, value, { root, name }) {
  const items = schema.prefixItems.map((item, at) => field(item, value[at], { root, name: `${name} ${at + 1}` }));
  return { node: group(items.map((item) => item.node)), read: (refuse) => items.map((item) => item.read(refuse)) };
}

/** Rows that can be added and removed. `row(value, removeButton)` makes the control of one. */
function rows(name, values, row) {
  const controls = new Set();
  const add = (value) => {
    const remove = button("×", null, { className: "remove", ariaLabel: `Remove from ${name}` });
    const control = row(value, remove);
    remove.onclick = () => {
      controls.delete(control);
      control.node.remove();
      more.focus();
    };
    controls.add(control);
    more.before(control.node);
    return control.node;
  };
  const more = button(`Add to ${name}`, () => add().querySelector("[id^=field]:is(input, select, textarea)")?.focus());
  const node = group(more);
  for (const value of values) add(value);
  return { node, read: (refuse) => [...controls].map((control) => control.read(refuse)) };
}

const list = (schema, value, { root, name }) =>
  rows(name, value, (item, remove) => field(schema.items, item, { root, name: `${name} item`, remove }));

function map(schema, value, { root, name }) {
  const keys = optionsOf(variants(schema.propertyNames, root)[0]);
  const keySchema = keys ? { enum: keys.map(String) } : { type: "string" };
  const entries = rows(name, unfinishedKind(value) ? value.typed || [] : Object.entries(value), (entry, remove) => {
    const key = field(keySchema, entry?.[0], { root, name: `${name} key` });
    const inner = field(valuesOf(schema), entry?.[1], { root, name: `${name} value`, remove });
    const node = element("div", { className: "entry" }, key.node, inner.node);
    return { node, read: (refuse) => [key.read(refuse), inner.read(refuse)] };
  });
  const read = (refuse) => {
    const pairs = entries.read(refuse);
    const seen = new Set();
    const twice = pairs.find(([key]) => seen.has(key) || !seen.add(key));
    // A plain object would put keys such as "2" in numerical order.
    if (!twice) return new Proxy(Object.fromEntries(pairs), { ownKeys: () => [...seen] });
    refuse(entries.node.querySelector("[id^=field]:is(select, textarea)"), `'${name}' has the key '${twice[0]}' twice.`);
    return unfinished("map", pairs);
  };
  return { node: entries.node, read };
}

const GROUPS = { object, tuple, list, map };
