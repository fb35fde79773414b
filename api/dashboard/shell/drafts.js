// What a person has half written. It survives a reload of the tab, and is forgotten with their key.

const STORED = "fairlane-drafts";
const all = () => JSON.parse(sessionStorage.getItem(STORED)) ?? {};

export const draft = (name) => all()[name];
export const keepDraft = (name, value) => sessionStorage.setItem(STORED, JSON.stringify({ ...all(), [name]: value }));
export const forgetDrafts = () => sessionStorage.removeItem(STORED);
