// A key that is shown only once.

import { h } from "../shell/dom.js";
import { inform } from "../shell/notices.js";
import { button } from "../shell/widgets.js";

// navigator.clipboard exists only under HTTPS and on localhost.
function copy({ target }) {
  getSelection().selectAllChildren(target.closest(".secret").querySelector("code"));
  if (!document.execCommand("copy")) throw new Error("The browser refused. The key is selected, so copy it by hand.");
  inform("The key is copied.");
}

export function secretBox(text, key, ...controls) {
  return h("div.note.warn.stack.secret", { key, role: "group", "aria-label": text },
    h("p", text),
    h("div.row", h("code", key), button("Copy", copy), controls));
}
