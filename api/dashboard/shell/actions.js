// How any module asks for the page to be brought up to date. main.js listens.

export const updates = new EventTarget();

const announce = (name, detail) => updates.dispatchEvent(new CustomEvent(name, { detail }));
let due = null;

// Draws the data that has been loaded again, soon. Lists hold their rows unless a person `isAsked`.
export function redraw({ isAsked = false } = {}) {
  if (!due) {
    due = { isAsked };
    queueMicrotask(() => {
      const detail = due;
      due = null;
      announce("redraw", detail);
    });
  }
  due.isAsked ||= isAsked;
}

// Loads the view's data again and draws it.
export const refresh = () => new Promise((waitFor) => announce("refresh", { waitFor }));

// Runs what a person asked for, and shows its effect or its failure. Work that awaits is taken to
// have changed something in the service.
export async function act(work, { isAsked = true } = {}) {
  try {
    const result = work();
    redraw({ isAsked });
    if (result instanceof Promise) await result.finally(refresh);
  } catch (error) {
    announce("failure", { error });
  }
}
