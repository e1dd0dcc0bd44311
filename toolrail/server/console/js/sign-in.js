// Asks for an API key, when the server wants one.

import { key } from "./api.js";
import { h } from "./dom.js";
import { notice } from "./widgets.js";

export function signIn(entered) {
  const refused = key.get() !== null;
  key.forget();
  const attributes = {
    type: "password",
    required: true,
    autocomplete: "off",
    pattern: "\\s*[!-~]+\\s*",
  };
  const input = h("input", {
    ...attributes,
    title: "Letters, digits and punctuation, with no spaces",
  });
  function onsubmit(event) {
    event.preventDefault();
    key.set(input.value.trim());
    entered();
  }
  queueMicrotask(() => input.focus());
  return h(
    "main.gate",
    h(
      "form.sign-in",
      { onsubmit },
      h("img", { src: "logo.svg", alt: "", width: 40, height: 40 }),
      h("h1", "Sign in to Toolrail"),
      h("p.muted", "This server needs an API key. It is kept in this tab only."),
      refused && notice("failed", "alert", "The server did not accept that key."),
      h("label.field", h("span", "API key"), input),
      h("button.button.primary", "Sign in"),
    ),
  );
}
