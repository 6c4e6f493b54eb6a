// Whatever comes from the cluster or the user is set as text, never as markup.
// Nothing is written again unless it has changed, since that would clear a selection in it.

export const byId = (id) => document.getElementById(id);

export function element(tag, attributes, ...children) {
  const drawn = ["line", "path", "text"].includes(tag);
  const made = document.createElementNS(`http://www.w3.org/${drawn ? "2000/svg" : "1999/xhtml"}`, tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

// `tone` is good, warning or bad.
export function say(node, text, tone) {
  if (node.textContent !== text) node.textContent = text;
  for (const each of ["good", "warning", "bad"]) node.classList.toggle(each, each === tone);
}

// Give a list one row for each of `keys`, in that order. Rows that it has already stay where they are.
export function rowsFor(list, keys, make) {
  const rows = new Map([...list.children].map((row) => [row.dataset.key, row]));
  for (const [key, row] of rows) if (!keys.includes(key)) row.remove();
  return keys.map((key, place) => {
    const row = rows.get(key) ?? make(key);
    row.dataset.key = key;
    if (list.children[place] !== row) list.insertBefore(row, list.children[place] ?? null);
    return row;
  });
}

export const clock = (ms) => new Date(ms).toLocaleTimeString();
