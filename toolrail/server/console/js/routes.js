// The page's own addresses. They are in the fragment, so the server needs no route for them.

import { path } from "./api.js";

export const links = {
  thread: (id) => path`#/threads/${id}`,
  start: (flow) => path`#/new/${flow}`,
  inbox: "#/inbox",
};

export function current() {
  const [, page, name] = location.hash.match(/^#\/(\w+)\/?(.*)$/) ?? [];
  try {
    return { page, name: decodeURIComponent(name ?? "") };
  } catch {
    return { page, name };
  }
}
