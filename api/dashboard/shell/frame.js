// What surrounds the views: the bar at the top, and the form that asks for a key.

import { h } from "./dom.js";
import { tabs } from "./navigation.js";
import { hasKey, signIn, urlOf } from "./service.js";
import { button, field, form, input, submit } from "./widgets.js";

export function header({ views, name, queue, signOut }) {
  return h("div.bar",
    h("h1", h("img", { src: urlOf("/dashboard/icon.svg"), alt: "" }), "Fairlane"),
    tabs({ path: [name] }, [...views].map(([each, { title }]) => [[each], title]), "Views"),
    h("div.account",
      hasKey() && queue && h("span.quiet", { id: "who" }, queue.tenant, queue.admin && " (admin)"),
      h("a", { href: urlOf("/docs") }, "API docs"),
      hasKey() && button("Forget key", signOut)));
}

// `why` says what was wrong with the last key, if there was one.
export function signInForm(why, onSignedIn) {
  async function onsubmit(values) {
    const key = values.key.trim();
    if (!/^[!-~]+$/.test(key)) throw new Error("A key is printable ASCII, without spaces.");
    await signIn(key).catch((error) => {
      throw error.isOutage ? new Error(`${error.message} The key has not been kept, so try again when it is back.`) : error;
    });
    onSignedIn();
  }
  const ondraw = (element) => document.activeElement.matches("body, main, #top div") && element.focus();
  return h("section.card.stack.sign-in",
    h("h2", "Sign in"),
    why && h("p.note.warn", { role: "status" }, why),
    form({ onsubmit },
      field("API key", input({ name: "key", type: "password", required: true, ondraw }), "It is kept in this tab only."),
      submit("Open")));
}
