// Reads a JSON Schema as a list of variants, each with the `kind` of input that it needs.
import { isFile } from "./files.js";
import { isNumber, isObject, member, same } from "./json.js";

// A draft is the form's value, with a marker wherever what was typed is no value yet.
const MARK = "\0unfinished";
export const unfinished = (kind, typed = "") => ({ [MARK]: kind, typed });
export const unfinishedKind = (value) => member(value, MARK);

/** A replacer for `JSON.stringify`, which leaves a blank out and writes any other marker as it was typed. */
export const withoutMarkers = (_, value) => (unfinishedKind(value) ? value.typed || undefined : value);

/** `above` holds the references that led here, so that a type which is nothing but itself ends. */
export function variants(schema, root, above = []) {
  const { $ref, anyOf, oneOf, allOf, ...rest } = isObject(schema) ? schema : {};
  if ($ref && !above.includes($ref)) {
    const target = member(root.$defs ?? root.definitions, decodeURIComponent($ref.split("/").pop()));
    return variants({ ...target, ...rest, title: target?.title, ref: $ref }, root, [...above, $ref]);
  }
  if (allOf?.length === 1) return variants({ ...allOf[0], ...rest }, root, above);
  const options = anyOf ?? oneOf ?? (Array.isArray(rest.type) && rest.type.map((type) => ({ ...rest, type })));
  if (!options) return [{ ...rest, kind: kindOf(rest) }];
  const all = options.flatMap((option) => variants(option, root, above));
  // This is how pydantic writes a Decimal. Only as a string does it keep its digits.
  const at = all.findIndex((one, index) => one.kind === "number" && all[index + 1]?.kind === "text");
  if (at >= 0) all.splice(at, 2, { ...all[at + 1], label: "decimal or text" }, all[at]);
  return all;
}

function kindOf(schema) {
  if (schema.type === "null") return "null";
  if (optionsOf(schema)) return "choice";
  if (schema.format === "file") return "file";
  if (schema.type === "string") return "text";
  if (schema.type === "integer" || schema.type === "number") return schema.type;
  if (schema.properties) return "object";
  if (schema.type === "object") return "map";
  if (schema.prefixItems) return "tuple";
  return schema.type === "array" ? "list" : "json";
}

export const optionsOf = (schema) =>
  schema.enum ?? ("const" in schema ? [schema.const] : schema.type === "boolean" ? [false, true] : null);

/** Whether an empty input is a value of this variant. It is none of a number, a date or a Decimal. */
export const mayBeEmpty = ({ kind, format, label }) =>
  !["integer", "number"].includes(kind) && !label && [undefined, "password", "file"].includes(format);

export const valuesOf = (map) => Object.values(map.patternProperties ?? {})[0] ?? map.additionalProperties;

/** The variant that shows `value` best, if any can show it whole. */
export function variantFor(value, options, root) {
  const scores = options.map((variant) => Number(fit(variant, value, root)));
  const best = Math.max(...scores);
  return best > 0 ? options[scores.indexOf(best)] : undefined;
}

function fit(variant, value, root) {
  if (variant.kind === "absent" || value === undefined) return variant.kind === "absent" && value === undefined;
  if (unfinishedKind(value)) return unfinishedKind(value) === variant.kind;
  const fits = (schema, inner) => variantFor(inner, variants(schema, root), root) !== undefined;
  switch (variant.kind) {
    case "null":
      return value === null;
    case "choice":
      return 2 * optionsOf(variant).some((option) => same(option, value));
    case "file":
      return 2 * isFile(value);
    case "text":
      return typeof value === "string";
    case "integer":
      return 2 * (isNumber(value) && /^-?\d+$/.test(JSON.stringify(value)));
    case "number":
      return isNumber(value);
    case "map":
      return isObject(value);
    case "tuple":
      return 2 * (Array.isArray(value) && value.length === variant.prefixItems.length);
    case "list":
      return Array.isArray(value) && 1 + (value.length > 0 && fits(variant.items, value[0])) / 2;
    case "object": {
      if (!isObject(value)) return false;
      const known = (name) => member(variant.properties, name);
      // Only the members that are not containers are looked into, so that this takes linear time.
      const isWrong = ([name, inner]) => !known(name) || (typeof inner !== "object" && !fits(known(name), inner));
      const missing = (variant.required ?? []).filter((name) => !Object.hasOwn(value, name));
      return 1.5 / (1 + Object.entries(value).filter(isWrong).length + missing.length);
    }
    default:
      return 0.001;
  }
}

// Pydantic checks no default, so `int = None` is common, and it writes a secret one as stars.
const hasDefault = (schema, root) =>
  variantFor(member(schema, "default"), variants(schema, root), root) !== undefined && schema.default !== "**********";

/** What a field shows before anything is typed. `above` holds the models around it. */
export function initial(schema, root, above = []) {
  if (hasDefault(schema, root)) return schema.default;
  if (schema?.examples?.length) return schema.examples[0];
  const options = variants(schema, root);
  if (options.some(({ kind }) => kind === "null")) return null;
  const variant = options.find(({ ref }) => !above.includes(ref));
  return variant ? blank(variant, root, above) : unfinished("json");
}

export function blank(variant, root, above = []) {
  const inner = (schema) => initial(schema, root, variant.ref ? [...above, variant.ref] : above);
  switch (variant.kind) {
    case "choice":
      return optionsOf(variant)[0];
    case "text":
      return "";
    case "map":
      return {};
    case "tuple":
      return variant.prefixItems.map(inner);
    case "list": {
      const isRecursive = variants(variant.items, root).some(({ ref }) => above.includes(ref));
      return Array.from({ length: Math.min(variant.minItems ?? !isRecursive, 10) }, () => inner(variant.items));
    }
    case "object": {
      const isFilled = ([name, schema]) => variant.required?.includes(name) || hasDefault(schema, root);
      const filled = Object.entries(variant.properties).filter(isFilled);
      return Object.fromEntries(filled.map(([name, schema]) => [name, inner(schema)]));
    }
    default:
      return unfinished(variant.kind);
  }
}
