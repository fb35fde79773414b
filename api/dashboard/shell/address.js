// The page's address, such as #/jobs?status=failed. All of it follows the #, so that it needs no
// route of the service and works under any prefix.

// Leaves out the values that are empty.
export function queryString(query = {}) {
  const given = Object.entries(query).flatMap(([name, values]) => [values].flat().map((value) => [name, value]));
  const text = new URLSearchParams(given.filter(([, value]) => value || value === 0)).toString();
  return text && `?${text}`;
}

export const href = (path, query) => `#/${path.map(encodeURIComponent).join("/")}${queryString(query)}`;

export function go(path, query) {
  location.hash = href(path, query);
}

export function address() {
  const [, path, query] = location.hash.match(/^#?([^?]*)(.*)$/);
  return { path: path.split("/").filter(Boolean).map(decoded), query: Object.fromEntries(new URLSearchParams(query)) };
}

function decoded(part) {
  try {
    return decodeURIComponent(part);
  } catch {
    return part;
  }
}
