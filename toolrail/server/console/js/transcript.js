// The conversation: turns, messages, calls, and what waits for a person.

import { callView } from "./call.js";
import { decisionView } from "./decision.js";
import { fill, h, keyed } from "./dom.js";
import { counted, moment } from "./format.js";
import { action, button, json, notice, section } from "./widgets.js";

const NEAR_THE_END = 80;

export function transcript(thread, { me, settled, view, fork, resume }) {
  const turns = h(".turns");
  const draft = h(".message.assistant.draft");
  const tail = h(".tail");
  const column = h(".column", turns, draft, tail);
  const element = h(
    ".scroller",
    { role: "log", "aria-label": "Conversation", tabindex: 0 },
    column,
  );
  let following = true;
  element.addEventListener("scroll", () => {
    following = element.scrollHeight - element.scrollTop - element.clientHeight < NEAR_THE_END;
  });
  const keepUp = () => following && (element.scrollTop = element.scrollHeight);
  new ResizeObserver(keepUp).observe(element);

  function showDraft() {
    fill(draft, thread.unstored);
    draft.hidden = !thread.busy;
    // A screen reader gets the whole answer once, rather than each piece of it.
    element.setAttribute("aria-busy", thread.busy);
    keepUp();
  }

  function turnView(number) {
    return h("section.turn", { "aria-label": `Turn ${number}`, "data-turn": number });
  }

  function render(viewed) {
    const earlier = () =>
      button(
        "Load earlier turns",
        action(() => thread.loadEarlier()),
      );
    keyed(turns, [
      thread.hasEarlier && ["earlier", 0, earlier],
      ...thread.turns.map(({ number }) => [number, number, turnView]),
    ]);
    const shown = new Set();
    for (const [place, turn] of thread.turns.entries()) {
      const part = turns.children[place + thread.hasEarlier];
      part.classList.toggle("later", turn.number > (viewed ?? Infinity));
      part.classList.toggle("viewed", turn.number === viewed);
      keyed(part, [...rowsOf(turn, thread, shown, { view, fork })]);
    }
    keyed(tail, [
      ...[...thread.pending.values()].map((call) => [
        call.id,
        call,
        () => decisionView(call, { me, settled }),
      ]),
      ...[...thread.operations.values()]
        .filter((operation) => operation.status === "queued" && operation.text)
        .map(({ id, text }) => [id, text, () => h(".message.user.queued", text)]),
      ["trouble", troubleOf(thread), (trouble) => troubleView(trouble, resume)],
    ]);
    showDraft();
  }

  function reveal(number) {
    following = number === null;
    if (following) keepUp();
    else turns.querySelector(".viewed")?.scrollIntoView({ block: "start" });
  }

  return { element, render, showDraft, reveal };
}

function* rowsOf(turn, thread, shown, actions) {
  const { number, started_at, tokens, status } = turn;
  yield ["heading", { number, started_at, tokens, status }, (data) => heading(data, actions)];
  function* calls(ids) {
    for (const id of ids.filter((id) => thread.calls.has(id) && !shown.has(id))) {
      shown.add(id);
      yield [`call ${id}`, thread.calls.get(id), callView];
    }
  }
  const made = turn.calls.map((call) => call.id);
  for (const [place, { role, text, calls: ids = [] }] of turn.messages.entries()) {
    // No message names a sub-flow's calls. They go before whatever was said or called after them.
    const answer = role === "assistant" && !ids.length && place === turn.messages.length - 1;
    yield* calls(answer ? made : made.slice(0, Math.max(0, made.indexOf(ids[0]))));
    if (text) yield [place, [role, text], messageView];
    yield* calls(ids);
  }
  yield* calls(made);
  if (turn.output) yield ["output", turn.output, (output) => section("Output", json(output))];
  if (status === "stopped") {
    yield [
      "stop",
      turn.detail ?? turn.reason,
      (why) => notice("refused", "alert", `Stopped. ${why}`),
    ];
  }
}

function messageView([role, text]) {
  // A note may quote a whole result, so it is one line until it is opened.
  if (role === "system") return h("details.message.system", h("summary", text));
  return h(`.message.${role}`, { dir: "auto" }, text);
}

function heading({ number, started_at, tokens, status }, { view, fork }) {
  const facts = [started_at && moment(started_at), tokens && counted(tokens, "token")];
  const small = (label, symbol, name, onclick) =>
    button(label, onclick, { kind: "quiet.small", symbol, "aria-label": name });
  return h(
    "header",
    h("strong", `Turn ${number}`),
    h("span", facts.filter(Boolean).join(" · ")),
    status !== "running" && [
      small("View", "eye", `View turn ${number}`, () => view(number)),
      small(
        "Fork",
        "fork",
        `Fork from turn ${number}`,
        action(() => fork(number)),
      ),
    ],
  );
}

function troubleOf({ offline, error, busy, info }) {
  if (offline) return { state: "waiting", text: "The connection was lost. Reconnecting…" };
  if (busy) return null;
  const resumable = info.status === "interrupted";
  if (error && error.code !== "cancelled")
    return { state: "failed", text: error.message, resumable };
  return resumable ? { state: "waiting", text: "This turn was interrupted.", resumable } : null;
}

function troubleView(trouble, resume) {
  if (!trouble) return h("div", { hidden: true });
  const again = trouble.resumable && button("Resume", action(resume));
  return notice(trouble.state, "alert", trouble.text, again);
}
