// Requests to the server that served this page. Paths are relative, so any prefix works.

import { parse } from "./format.js";

const KEY = "toolrail.key";

export const key = {
  get: () => sessionStorage.getItem(KEY),
  set: (value) => sessionStorage.setItem(KEY, value),
  forget: () => sessionStorage.removeItem(KEY),
};

export class ApiError extends Error {
  constructor(status, code, message) {
    super(message);
    Object.assign(this, { status, code });
  }
}

// A template tag that percent-encodes what is put into a path.
export const path = (parts, ...values) => String.raw(parts, ...values.map(encodeURIComponent));

export function newId() {
  const bytes = crypto.getRandomValues(new Uint8Array(8));
  return [...bytes].map((byte) => byte.toString(16).padStart(2, "0")).join("");
}

export async function request(route, { query = {}, body, headers = {}, ...options } = {}) {
  const url = new URL(`v1/${route}`, document.baseURI);
  url.search = new URLSearchParams(
    Object.entries(query).filter(([, value]) => (value ?? "") !== ""),
  );
  if (key.get()) headers.Authorization = `Bearer ${key.get()}`;
  if (body) headers["Content-Type"] = "application/json";
  const response = await fetch(url, { ...options, headers, body: JSON.stringify(body) }).catch(
    () => {
      throw new ApiError(
        0,
        "unreachable",
        "The server can't be reached. Check that it is running.",
      );
    },
  );
  if (response.ok) return response;
  if (response.status === 401) dispatchEvent(new Event("unauthorized"));
  const { error } = await response.json().catch(() => ({}));
  const message = error?.message ?? `The server answered with status ${response.status}.`;
  throw new ApiError(response.status, error?.code, message);
}

export async function get(route, query) {
  return parse(await (await request(route, { query })).text());
}

export async function post(route, body = {}, options = {}) {
  return (await request(route, { method: "POST", body, ...options })).json();
}
