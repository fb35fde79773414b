// What an admin has typed in a tenant's form, beside what the tenant has now.
//
// Only the settings that were touched are kept, each with the value that it had then. The others
// follow the service. So another admin's edit of them is shown, and is never sent back over.

import { draft, keepDraft } from "../shell/drafts.js";
import { SETTINGS } from "./settings.js";

// The order of a list of models means nothing.
const canonical = (value) => JSON.stringify(Array.isArray(value) ? value.toSorted() : value);
const isSame = (one, other) => canonical(one) === canonical(other);

export class Edits {
  #draftName; #current; #defaults;

  constructor(id, current, defaults) {
    [this.#draftName, this.#current, this.#defaults] = [`tenant ${id}`, current, defaults];
  }

  get #touched() {
    return draft(this.#draftName) ?? {};
  }

  #keep({ name }, edit) {
    keepDraft(this.#draftName, { ...this.#touched, [name]: edit });
  }

  current = ({ name }) => this.#current[name] ?? null;

  entry(setting) {
    const edit = this.#touched[setting.name];
    return edit ? edit.entry : setting.kind.entryOf(this.current(setting));
  }

  // Undefined if the entry cannot be read.
  value = (setting) => setting.kind.valueOf(this.entry(setting));

  enter(setting, entry) {
    this.#keep(setting, { expected: this.current(setting), ...this.#touched[setting.name], entry });
  }

  isChanged(setting) {
    const value = this.value(setting), meant = value === null ? this.#defaults[setting.name] ?? null : value;
    return setting.name in this.#touched && !isSame(meant, this.current(setting));
  }

  isInConflict = (setting) => this.isChanged(setting) && !isSame(this.#touched[setting.name].expected, this.current(setting));
  changed = () => SETTINGS.filter((each) => this.isChanged(each));

  keepMine = (setting) => this.#keep(setting, { entry: this.entry(setting), expected: this.current(setting) });
  drop = (setting) => this.#keep(setting, undefined);
  dropAll = () => keepDraft(this.#draftName, undefined);

  // The body of a PATCH, and a function to call once it is saved, which keeps what was typed since.
  toSave() {
    const sent = this.#touched, pairs = (pick) => Object.fromEntries(this.changed().map((each) => [each.name, pick(each)]));
    const body = { settings: pairs(this.value), expected: pairs((each) => (this.isInConflict(each) ? sent[each.name].expected : this.current(each))) };
    const onSaved = (saved) => {
      this.#current = saved;
      for (const each of SETTINGS.filter(({ name }) => name in sent)) {
        if (isSame(this.entry(each), sent[each.name].entry)) this.drop(each);
        else this.keepMine(each);
      }
    };
    return { body, onSaved };
  }
}
