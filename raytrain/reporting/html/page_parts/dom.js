// Strings among the children become text, never markup.
function element(tag, attributes = {}, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== null) made.setAttribute(name, value);
  }
  made.append(...children.filter((child) => child !== null));
  return made;
}

// `old` is updated in place to match `fresh`, so that scrolling, the focus and open details stay as they are.
// An element marked `data-kept` is skipped, since another script fills it.
function morph(old, fresh) {
  if (!(old instanceof Element)) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  if (old.hasAttribute("data-kept")) return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (name === "open" || old.getAttribute(name) === fresh.getAttribute(name)) continue;
    if (fresh.hasAttribute(name)) old.setAttribute(name, fresh.getAttribute(name));
    else old.removeAttribute(name);
  }
  morphChildren(old, [...fresh.childNodes]);
}

function morphChildren(parent, children) {
  const kind = (node) => `${node.nodeName}#${node.id ?? ""}${node.dataset && "kept" in node.dataset ? "!" : ""}`;
  const unused = Map.groupBy(parent.childNodes, kind);
  const wanted = children.map((fresh) => {
    const old = unused.get(kind(fresh))?.shift();
    if (old) morph(old, fresh);
    return old ?? fresh;
  });
  for (const node of [...unused.values()].flat()) node.remove();
  // Text nodes are moved in preference to elements, since a moved element loses its scrolling and the focus.
  let next = parent.firstChild;
  for (const node of wanted) {
    while (next instanceof Text && node instanceof Element && node.parentNode === parent) next = next.nextSibling;
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}
