// Files as JSON has them: { name, data }, with `data` in base64.
import { counted, element } from "./dom.js";
import { isObject } from "./json.js";

const THUMBNAIL = 640;

export const bytesOf = (base64) => Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));

const sizeOf = ({ data }) => Math.floor((data.replace(/=+$/, "").length * 3) / 4);

export const describeFile = (file) => `${file.name} (${counted(sizeOf(file), "byte")})`;

export const isFile = (value) =>
  typeof value?.name === "string" && typeof value.data === "string" && Object.keys(value).length === 2;

export const filesOf = (value) =>
  isFile(value) ? [value] : Array.isArray(value) || isObject(value) ? Object.values(value).flatMap(filesOf) : [];

/** The bytes of an image in a call's details. The host leaves large ones out, and those are looked for in the `input`. */
export function imageData({ name, data: size, base64 }, input) {
  const isIt = (file) => file.name === name && String(sizeOf(file)) === size.replace(/\D/g, "");
  return base64 ?? filesOf(input).find(isIt)?.data;
}

/** A canvas, which runs nothing that a file holds. It stays hidden unless the browser can draw the file. */
export function picture(name, base64, longestSide = THUMBNAIL) {
  const canvas = element("canvas", { className: "picture", role: "img", ariaLabel: name, hidden: true });
  const draw = async () => {
    const bitmap = await createImageBitmap(new Blob([bytesOf(base64)]));
    const scale = Math.min(1, longestSide / Math.max(bitmap.width, bitmap.height));
    const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
    Object.assign(canvas, { width, height, hidden: false }).getContext("2d").drawImage(bitmap, 0, 0, width, height);
  };
  draw().catch(() => {});
  return canvas;
}
