// Builds and updates the page's elements. Names come from the traced program, and only ever become text nodes.

export const part = (id) => document.getElementById(id);

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

/** `kind` is a tag, perhaps with classes: `p.faint`. Lists of children are flattened, and empty ones left out. */
export function element(kind, properties, ...children) {
  const [tag, ...classes] = kind.split(".");
  const made = Object.assign(document.createElement(tag), properties);
  made.classList.add(...classes);
  made.append(...present(children));
  return made;
}

/**
 * Gives `parent` these children. It changes the elements that are there rather than replacing them, so that a
 * live page does not take the focus, the scroll position or a click away from its reader.
 */
export function fill(parent, ...children) {
  const wanted = [...element("div", {}, children).childNodes];
  wanted.forEach((node, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(node);
    else if (old.nodeName !== node.nodeName) old.replaceWith(node);
    else if (node instanceof Text) old.data === node.data || (old.data = node.data);
    else update(old, node);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

function update(old, node) {
  for (const name of new Set([...old.getAttributeNames(), ...node.getAttributeNames()])) {
    // Whether a list is open is the reader's choice. A style may not be set as an attribute under our policy.
    if (name === "open" || name === "style") continue;
    if (node.hasAttribute(name)) old.setAttribute(name, node.getAttribute(name));
    else old.removeAttribute(name);
  }
  old.style.cssText = node.style.cssText;
  old.onclick = node.onclick;
  fill(old, [...node.childNodes]);
}

/** A sentence in which a command stands between backticks. */
export const withCode = (sentence) => sentence.split("`").map((piece, index) => (index % 2 ? element("code", {}, piece) : piece));

/** A report's notes. Those that need no action are folded into one line, as the commands do. */
export function notes({ important, minor, gist }) {
  const list = (kind, sentences) => sentences.length > 0 && element(kind, {}, sentences.map((it) => element("li", {}, it)));
  return [
    list("ul.important", important),
    minor.length > 0 && element("details.faint", {}, element("summary", {}, `Minor notes: ${gist}`), list("ul", minor)),
  ];
}

/** The calls of one stack, innermost first, each with its file and line. */
export function calls(stack) {
  const call = ({ name, source, is_origin, title = name }) =>
    element(is_origin ? "li.origin" : "li", { title }, name, source && [" ", element("span.source", {}, source)]);
  return element("ol.calls", {}, stack.map(call));
}
