// Shows a JSON value. Its schema says which parts are quotes and files.
import { button, download, element } from "./dom.js";
import { bytesOf, describeFile, picture } from "./files.js";
import { isObject, member } from "./json.js";
import { valuesOf, variantFor, variants } from "./schema.js";

/** Gives the `node`, and the `quotes` in it as { path, text, tint }. */
export function showValue(value, schema) {
  const root = schema ?? {};
  const node = element("pre", { className: "value" });
  const [quotes, files] = [[], []];
  let text = "";
  const add = (child) => {
    node.append(text, child);
    text = "";
  };

  function write(inner, given, path, indent) {
    const variant = (given && variantFor(inner, variants(given, root), root)) || {};
    if (variant.kind === "file") {
      files.push(inner);
      inner = { name: inner.name, data: "…" };
    }
    if (variant.format === "quote" && inner) {
      quotes.push({ path: path.replace(/^\./, "") || "output", text: inner, tint: `tint-${quotes.length % 4}` });
      return add(element("mark", { className: quotes.at(-1).tint }, JSON.stringify(inner)));
    }
    const isList = Array.isArray(inner);
    const entries = isList || isObject(inner) ? Object.entries(inner) : [];
    if (!entries.length) return void (text += JSON.stringify(inner));
    text += isList ? "[" : "{";
    entries.forEach(([key, part], at) => {
      text += `${at ? "," : ""}\n${indent}  ${isList ? "" : `${JSON.stringify(key)}: `}`;
      const own = isList ? variant.prefixItems?.[at] : member(variant.properties, key);
      const type = own ?? (isList ? variant.items : valuesOf(variant));
      write(part, type, isList ? `${path}[${key}]` : `${path}.${key}`, `${indent}  `);
    });
    text += `\n${indent}${isList ? "]" : "}"}`;
  }

  write(value, schema, "", "");
  add("");
  const saves = files.map((file) => button(`Download ${describeFile(file)}`, () => download(file.name, bytesOf(file.data))));
  const pictures = files.map(({ name, data }) => picture(name, data));
  const actions = saves.length > 0 && element("div", { className: "actions" }, saves);
  return { node: element("div", {}, node, pictures, actions), quotes };
}
