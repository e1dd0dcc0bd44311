// Every call that waits for someone, across threads.

import { get } from "./api.js";
import { decisionView } from "./decision.js";
import { fill, h, keyed } from "./dom.js";
import { links } from "./routes.js";
import { button, empty, failure, loading } from "./widgets.js";

const PAGE = 50;

export function inbox(me, settled) {
  const count = h("span.count", { hidden: true });
  const list = h(".column.page.inbox");
  let [pages, asked] = [1, 0];

  async function read() {
    const found = { calls: [], next: null };
    for (let page = 0; page < pages && (page === 0 || found.next); page++) {
      const { calls, next } = await get("pending", { limit: PAGE, after: found.next });
      Object.assign(found, { calls: [...found.calls, ...calls], next });
    }
    return found;
  }

  async function refresh() {
    const mine = ++asked;
    const { calls, next, error } = await read().catch((error) => ({ error }));
    // A passing failure must not take away a form that someone is filling in.
    if (mine !== asked || (error && list.querySelector(".decision"))) return;
    if (error)
      return keyed(list, [
        ["error", error.message, () => failure("The inbox can't be read", error, refresh)],
      ]);
    fill(count, `${calls.length}${next ? "+" : ""}`).hidden = calls.length === 0;
    const card = (call) =>
      decisionView(call, {
        me,
        settled,
        source: h("a", { href: links.thread(call.thread) }, `Thread ${call.thread}`),
      });
    const text = "Approvals, unknown outcomes and awaited results show up here.";
    keyed(list, [
      calls.length === 0 && ["empty", 0, () => empty("inbox", "Nothing waits for you", text)],
      ...calls.map((call) => [`call ${call.id}`, call, card]),
      next && ["more", 0, () => button("Load more", () => (pages++, refresh()))],
    ]);
  }

  fill(list, loading());
  return { count, refresh, page: (main, bar) => fill(main, bar("Inbox"), h(".scroller", list)) };
}
