// A call that waits, with the forms that settle it: approve, edit, reject, resolve or deliver.

import { path, post } from "./api.js";
import { fill, h } from "./dom.js";
import { asText, moment } from "./format.js";
import { icon } from "./icons.js";
import { button, fields, notice, parsed, toast } from "./widgets.js";

const KINDS = {
  approval: { symbol: "clock", title: "Needs approval", choices: approvalChoices },
  resolution: { symbol: "alert", title: "Outcome unknown", choices: resolutionChoices },
  result: { symbol: "clock", title: "Waits for a result", choices: resultChoices },
};

// `settled` is called once the server has taken the decision. `source` names the thread.
export function decisionView(call, { me, settled, source }) {
  const kind = KINDS[call.waits_for];
  const [controls, problem] = [h("fieldset"), h("div")];
  const card = {
    call,
    async send(verb, body, done) {
      fill(problem);
      controls.disabled = true;
      try {
        await post(path`calls/${call.id}/${verb}`, body());
        toast(`${done} ${call.tool}.`);
        settled();
      } catch (error) {
        if (problem.isConnected) fill(problem, notice("failed", "alert", error.message));
        else toast(error.message, "failed");
        controls.disabled = false;
      }
    },
    ask(inputs, label, kind, submit) {
      const onsubmit = (event) => (event.preventDefault(), submit());
      const back = button("Back", () => offer().querySelector("button").focus());
      const actions = h(".actions", h(`button.button.${kind}`, label), back);
      fill(controls, h("form", { onsubmit }, inputs, actions));
      controls.querySelector("input, textarea, button").focus();
    },
  };
  const offer = () => (fill(problem), fill(controls, h(".actions", kind.choices(card))));
  const allowed = me.rights.includes(call.waits_for === "result" ? "deliver" : "approve");
  return h(
    "article.decision",
    { "data-state": "waiting", "aria-label": `${kind.title}: ${call.tool}` },
    h(
      "header",
      icon(kind.symbol),
      h("strong", kind.title),
      call.flow && h("span", `${call.flow} ›`),
      h("code", call.tool),
      source,
    ),
    h(
      ".decision-body",
      fields(call.args),
      call.waits_for !== "approval" && call.reason && h("p.muted", call.reason),
      call.expires_at && h("p.muted.small", `Expires ${moment(call.expires_at)}`),
      problem,
      allowed ? offer() : h("p.muted", "Your key may not decide this. Someone else has to."),
    ),
  );
}

const labelled = (label, input) => h("label.field", h("span", label), input);

function approvalChoices({ call, send, ask }) {
  function edit() {
    const inputs = Object.entries(call.args).map(([name, value]) => {
      const input = h("textarea.mono", { rows: 1, spellcheck: "false" }, asText(value));
      const read = () => (typeof value === "string" ? input.value : parsed(input.value, name));
      return { name, input, read };
    });
    const changed = () => inputs.filter(({ input }) => input.value !== input.defaultValue);
    const body = () => ({
      args: Object.fromEntries(changed().map(({ name, read }) => [name, read()])),
    });
    const form = inputs.map(({ name, input }) => labelled(name, input));
    ask(form, "Approve with changes", "primary", () => send("approve", body, "Approved"));
  }
  function reject() {
    const reason = h("input", { placeholder: "Optional. The model reads it." });
    const body = () => ({ reason: reason.value || null });
    ask(labelled("Reason", reason), "Reject call", "danger", () =>
      send("reject", body, "Rejected"),
    );
  }
  return [
    button("Approve", () => send("approve", () => ({}), "Approved"), {
      kind: "primary",
      symbol: "check",
    }),
    Object.keys(call.args).length > 0 && button("Edit", edit),
    button("Reject", reject),
  ];
}

function resultInput(placeholder) {
  const input = h("textarea.mono", { rows: 3, spellcheck: "false", placeholder });
  const read = () => (input.value.trim() ? parsed(input.value, "The result") : null);
  return [labelled("Result, as JSON", input), read];
}

function resolutionChoices({ send, ask }) {
  function happened() {
    const [field, read] = resultInput(
      "What the tool would have returned. Later steps may need it.",
    );
    const body = () => ({ happened: true, result: read() });
    ask(field, "Resolve", "primary", () => send("resolve", body, "Resolved"));
  }
  const didNot = () => send("resolve", () => ({ happened: false }), "Resolved");
  return [button("It happened", happened), button("It did not happen", didNot)];
}

function resultChoices({ send, ask }) {
  function deliver() {
    const [field, read] = resultInput("What the call gave.");
    const body = () => ({ result: read() });
    ask(field, "Deliver", "primary", () => send("deliver", body, "Delivered the result of"));
  }
  function fail() {
    const error = h("input", { required: true, placeholder: "The model reads it." });
    const body = () => ({ error: error.value });
    ask(labelled("What went wrong", error), "Fail call", "danger", () =>
      send("deliver", body, "Failed"),
    );
  }
  return [button("Enter the result", deliver, { kind: "primary" }), button("It failed", fail)];
}
