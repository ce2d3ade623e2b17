export const byId = (id) => document.getElementById(id);

// Children are appended as nodes or as text, so nothing that a model wrote is ever parsed as HTML.
export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter((child) => child != null));
  return node;
}
