// Widgets whose state is in the address, so that it survives a reload and Back.

import { go, href } from "./address.js";
import { h } from "./dom.js";
import { button } from "./widgets.js";

export const link = (path, query, ...children) => h("a", { href: href(path, query) }, children);

// The tab with the longest path that the place begins with is the current one.
export function tabs(place, choices, label = "Sections") {
  const shown = choices.filter(Boolean);
  const matching = shown.map(([path]) => path).filter((path) => path.every((part, index) => part === place.path[index]));
  const [current] = matching.sort((a, b) => b.length - a.length);
  return h("nav.tabs", { "aria-label": label },
    shown.map(([path, text]) => h("a", { href: href(path), "aria-current": path === current ? "page" : null }, text)));
}

// A change to a named field goes into the address, and leads back to the first page.
export function filters(place, ...fields) {
  const apply = (event) => {
    event.preventDefault();
    go(place.path, { ...place.query, after: null, ...Object.fromEntries(new FormData(event.currentTarget)) });
  };
  // Without a submit button, Enter does nothing in a form with several text fields.
  return h("form.filters", { role: "search", autocomplete: "off", onchange: apply, onsubmit: apply }, fields, h("button", { hidden: true }));
}

// The address's `after` has the last id of each earlier page.
const earlierPages = (place) => place.query.after?.split(",") ?? [];

export const cursor = (place) => earlierPages(place).at(-1);

export function pager(place, list) {
  const earlier = earlierPages(place), turnTo = (ids) => () => go(place.path, { ...place.query, after: ids.join(",") });
  return (earlier.length > 0 || list.has_more) && h("nav.row.end", { "aria-label": "Pages" },
    h("span.quiet", `Page ${earlier.length + 1}`),
    button("Previous", turnTo(earlier.slice(0, -1)), { disabled: !earlier.length }),
    button("Next", turnTo([...earlier, list.last_id]), { disabled: !list.has_more }));
}

// One page of rows that are all here, in the shape of the API's lists.
export function pageOf(rows, place, size) {
  const start = rows.findIndex((row) => row.id === cursor(place)) + 1, data = rows.slice(start, start + size);
  return { data, last_id: data.at(-1)?.id, has_more: start + size < rows.length };
}
