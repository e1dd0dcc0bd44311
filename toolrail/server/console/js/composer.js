// Where a message is written, with the context that goes to the tools.

import { newId } from "./api.js";
import { fill, h } from "./dom.js";
import { icon } from "./icons.js";
import { action, iconButton, notice, parsed } from "./widgets.js";

// It is kept from one thread to the next, as it says who the conversation is for.
let lastContext = "";

export function composer({ me, send, stop }) {
  const text = h("textarea", {
    id: "message",
    rows: 1,
    dir: "auto",
    "aria-label": "Message",
    placeholder: "Write a message",
  });
  const context = h(
    "textarea.mono",
    { rows: 2, spellcheck: "false", placeholder: '{"customer": {"id": "C7"}}' },
    lastContext,
  );
  const contextField = h(
    "label.field",
    { hidden: !lastContext },
    h("span", "Context for the tools, as JSON. The model doesn't see it."),
    context,
  );
  const sender = h(
    "button.button.primary.square",
    { "aria-label": "Send", title: "Send" },
    icon("send"),
  );
  const stopper = iconButton("stop", "Stop the turn", action(stop), { hidden: true });
  const toggle = iconButton("braces", "Context for the tools", () => {
    contextField.hidden = !contextField.hidden;
    (contextField.hidden ? text : context).focus();
  });
  toggle.hidden = !me.rights.includes("context");
  if (!me.rights.includes("chat")) {
    text.disabled = sender.disabled = true;
    text.placeholder = "Your key may not send messages";
  }
  const problem = h("div");
  // A message that failed to send keeps its key, as the server may have got it all the same.
  let attempt = null;

  async function submit() {
    const message = text.value.trim();
    if (!message || sender.disabled) return;
    if (attempt?.message !== message) attempt = { message, key: newId() };
    sender.disabled = text.readOnly = true;
    try {
      lastContext = context.value.trim();
      const body = {
        text: message,
        context: lastContext ? parsed(lastContext, "The context") : undefined,
      };
      await send(body, attempt.key);
      [text.value, attempt] = ["", null];
      fill(problem);
    } catch (error) {
      fill(problem, notice("failed", "alert", `Not sent. ${error.message}`));
    }
    sender.disabled = text.readOnly = false;
  }

  text.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    submit();
  });
  const onsubmit = (event) => (event.preventDefault(), submit());
  return {
    element: h(
      "form.composer.column",
      { onsubmit },
      problem,
      contextField,
      h(".composer-box", text, toggle, stopper, sender),
    ),
    say: (message) => ((text.value = message), submit()),
    setBusy: (busy) => (stopper.hidden = !busy),
  };
}
